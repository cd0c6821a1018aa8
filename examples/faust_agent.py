"""Your own Faust agent, which reacts to a stream's clusterings: it reports each cluster that is born or dies.

STREAM=riders BROKER=127.0.0.1:9092 python examples/faust_agent.py worker --without-web
"""

import os

import faust

from streamproc.protocol import decode_clustering

STREAM = os.environ.get("STREAM", "riders")

app = faust.App(
    f"{STREAM}-alerts",
    broker=f"kafka://{os.environ.get('BROKER', '127.0.0.1:9092')}",
    # A fenced worker may leave an aborted clustering on the topic. This setting makes Faust read only
    # committed records; it has no separate setting for the isolation level.
    processing_guarantee="exactly_once",
    worker_redirect_stdouts=False,
)
# internal=True would let Faust create the topic, which the streamproc worker must do.
clusterings = app.topic(f"{STREAM}.clusterings", key_type=bytes, value_serializer="raw", internal=False)


@app.agent(clusterings)
async def report_changes(records):
    async for record in records:
        clustering = decode_clustering(record)
        centers = {cluster.id: cluster.center for cluster in clustering.clusters}
        for change in clustering.changes:
            location = f" at {centers[change.cluster]}" if change.cluster in centers else ""
            print(f"{clustering.sequence}: cluster {change.cluster} {change.type}{location}", flush=True)


if __name__ == "__main__":
    app.main()
