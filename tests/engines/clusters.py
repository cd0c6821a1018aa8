"""Spark and Dask clusters whose workers are separate processes on the loopback interface."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]


@contextmanager
def run_spark(directory, executor_count, executor_megabytes=1024, is_short_lived=True):
    """Yield a session with one core in each executor. A process can start only one."""
    import pyspark
    from pyspark.sql import SparkSession

    # Executors write their logs under SPARK_HOME, which would otherwise be the installed package.
    (home := directory / f"home-{os.getpid()}").mkdir(parents=True)
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(Path(pyspark.__file__).with_name(name))
    environment = {
        "SPARK_HOME": str(home),
        "SPARK_SCALA_VERSION": "2.13",
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
        "SPARK_LOCAL_DIRS": str(directory),
        "PYSPARK_PYTHON": sys.executable,
        "PYTHONPATH": str(ROOT),
    }
    java_options = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC" if is_short_lived else ""  # less compilation
    settings = {
        "spark.master": f"local-cluster[{executor_count},1,{executor_megabytes}]",
        "spark.executor.memory": f"{executor_megabytes}m",
        "spark.driver.extraJavaOptions": java_options,
        "spark.executor.extraJavaOptions": java_options,
        "spark.scheduler.minRegisteredResourcesRatio": 1,
        "spark.cores.max": executor_count,
        "spark.sql.warehouse.dir": str(directory),
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
        "spark.log.level": "ERROR",
    }
    with mock.patch.dict(os.environ, environment):
        session = SparkSession.builder.config(map=settings).getOrCreate()
    jvm = session.sparkContext._gateway.proc
    try:
        yield session
    finally:
        session.stop()
        jvm.stdin.close()  # the JVM exits at the end of its input
        jvm.wait(60)


@contextmanager
def run_dask(directory, worker_count):
    """Yield a client of a cluster with one thread in each worker process."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            local_directory=str(directory),
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client
