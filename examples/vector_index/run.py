"""Follow a pgvector table through churn, retrain when that gains enough, and hand the centres to faiss.

The documents are WordNet's definitions, embedded by all-MiniLM-L6-v2; see benchmarks/sentences.py.
"""

import argparse
import tempfile
from pathlib import Path

import faiss
import numpy as np
import psycopg
from pgvector.psycopg import register_vector

from benchmarks.sentences import load_sentences
from examples.debezium.services import run_postgres
from sketches import Clustering, SketchTable

DIM, QUERY_SHARE, NEIGHBOUR_COUNT = 384, 0.1, 10
MAX_GAIN = 0.02
# A trigger queues the id of each changed row, in the transaction that changes it.
SCHEMA = f"""
CREATE TABLE documents (id bigint PRIMARY KEY, topic text, body text, embedding vector({DIM}) NOT NULL);
CREATE TABLE changed_ids (id bigint NOT NULL);
CREATE FUNCTION queue_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO changed_ids SELECT DISTINCT id FROM (VALUES (OLD.id), (NEW.id)) AS ids (id) WHERE id IS NOT NULL;
    RETURN NULL;
END $$;
CREATE TRIGGER queue_change AFTER INSERT OR UPDATE OR DELETE ON documents
    FOR EACH ROW EXECUTE FUNCTION queue_change();
"""
POP_CHANGES = """
WITH popped AS (DELETE FROM changed_ids WHERE ctid = ANY (ARRAY(SELECT ctid FROM changed_ids LIMIT 10000)) RETURNING id)
SELECT id, embedding FROM (SELECT DISTINCT id FROM popped) AS ids LEFT JOIN documents USING (id)
"""


def apply_changes(connection: psycopg.Connection, table: SketchTable) -> None:
    """Empty the queue into `table`. After a crash a batch is applied again, which changes nothing."""
    while True:
        with connection.transaction():
            if not (rows := connection.execute(POP_CHANGES, binary=True).fetchall()):
                return
            if live := {id_: vector.to_numpy() for id_, vector in rows if vector is not None}:
                table.upsert(list(live), np.array(list(live.values())))
            table.delete([id_ for id_, vector in rows if vector is None])


def report_drift(connection: psycopg.Connection, table: SketchTable, baseline: Clustering) -> Clustering:
    """Print the drift since `baseline`, and return the clustering that the index should now use."""
    apply_changes(connection, table)
    report = table.measure_drift(baseline)
    print(f"  {len(table):,} documents: {report}")
    for cluster in report.new_clusters[:3]:
        query = "SELECT body FROM documents WHERE id = %s"
        (body,) = connection.execute(query, cluster.example_ids[:1]).fetchone()
        print(f"  new: {cluster.size:,.0f} documents, such as {cluster.example_ids[0]}, {body[:70]!r}")
    if report.retrain_gain <= MAX_GAIN:
        return baseline
    print(f"  the gain exceeds {MAX_GAIN:.0%}, so the index gets the retrained centres")
    return report.retrained


def compare_indexes(indexes: dict[str, faiss.IndexIVF], vectors: np.ndarray, queries: np.ndarray) -> None:
    """Fill each of the empty `indexes`, and print its recall and the vectors that a query reads."""
    _, expected = faiss.knn(queries, vectors, NEIGHBOUR_COUNT, faiss.METRIC_INNER_PRODUCT)
    print(f"recall@{NEIGHBOUR_COUNT} of {len(queries):,} queries, and (vectors read by each)")
    for name, index in indexes.items():
        index.add(vectors)
        list_sizes, cells = np.array(list(map(index.get_list_size, range(index.nlist)))), []
        for index.nprobe in (1, 4, 16):
            _, found = index.search(queries, NEIGHBOUR_COUNT)
            recall = (found[:, :, None] == expected[:, None, :]).any(axis=1).mean()
            read_count = list_sizes[index.quantizer.assign(queries, index.nprobe)].sum(axis=1).mean()
            cells.append(f"nprobe {index.nprobe}: {recall:.4f} ({read_count:,.0f})")
        print(f"  {name:<20}", *cells, sep="   ")


def run_example(connection: psycopg.Connection, table: SketchTable, list_count: int) -> Clustering:
    sentences = load_sentences()
    topics, position = sentences.topics, np.linspace(0, 1, len(sentences.ids))  # they are in random order
    is_query, is_reserved = position < QUERY_SHARE, position > 0.95

    def insert_documents(mask: np.ndarray) -> None:
        with connection.cursor().copy("COPY documents FROM STDIN WITH (FORMAT BINARY)") as copy:
            copy.set_types(["int8", "text", "text", "vector"])
            for row in np.flatnonzero(mask & ~is_query):
                body = sentences.texts[row].decode()
                copy.write_row((int(sentences.ids[row]), str(topics[row]), body, sentences.vectors[row]))

    is_late = np.isin(topics, ["food", "animal", "plant"])
    insert_documents(~is_late & ~is_reserved)
    apply_changes(connection, table)
    first = baseline = table.cluster(list_count, "k-means")
    print(f"Trained on the table: {first}")

    print("5% of the documents are replaced by similar ones")
    connection.execute("DELETE FROM documents WHERE id % 20 = 0")
    insert_documents(~is_late & is_reserved)
    baseline = report_drift(connection, table, baseline)
    print("Documents about food arrive")
    insert_documents(topics == "food")
    baseline = report_drift(connection, table, baseline)
    print("Animals and plants arrive, and people are deleted")
    insert_documents(is_late & (topics != "food"))
    connection.execute("DELETE FROM documents WHERE topic = 'person'")
    baseline = report_drift(connection, table, baseline)

    rows = connection.execute("SELECT embedding FROM documents ORDER BY id", binary=True)
    vectors = np.array([vector.to_numpy() for (vector,) in rows])
    retrained = faiss.index_factory(DIM, f"IVF{list_count},Flat", faiss.METRIC_INNER_PRODUCT)
    retrained.train(vectors)
    indexes = {"never retrained": first.to_faiss(), "retrained by faiss": retrained}
    indexes["from the sketch"] = baseline.to_faiss()
    compare_indexes(indexes, vectors, sentences.vectors[is_query & (topics != "person")])
    return baseline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lists", type=int, default=128, help="the number of inverted lists")
    list_count, directory = parser.parse_args().lists, Path(tempfile.mkdtemp(prefix="vector-index-"))
    with (
        run_postgres(directory) as database,
        psycopg.connect(
            host="127.0.0.1",
            port=database.port,
            user="postgres",
            password=database.password,
            autocommit=True,
            client_encoding="utf8",
        ) as connection,
        SketchTable(
            DIM, path=directory / "table", dtype="float32", metric="cosine", max_k=list_count
        ) as table,
    ):
        try:
            connection.execute("CREATE EXTENSION vector")
        except psycopg.Error as error:
            raise SystemExit(f"{error}\nPut the initdb of a PostgreSQL with pgvector on the PATH") from None
        register_vector(connection)
        connection.execute(SCHEMA)
        run_example(connection, table, list_count).save(directory / "baseline.npz")
    print(f"baseline.npz is in {directory}")


if __name__ == "__main__":
    main()
