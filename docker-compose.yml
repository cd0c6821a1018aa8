# Kafka, two workers and a demo producer, for a stream named "points". Clients on the host use 127.0.0.1:9092.
#
#   docker compose up --build --detach
#   docker compose exec worker streamproc tail
#   docker compose port worker 6066    # where the host finds the live page and /metrics
name: streamproc

x-stream: &stream
  STREAMPROC_NAME: points
  STREAMPROC_SHARDS: "2"
  STREAMPROC_POINTS_DIM: "2"
  STREAMPROC_CLUSTERING_K: "6"
  STREAMPROC_KAFKA_BOOTSTRAP_SERVERS: kafka:19092

x-streamproc: &streamproc
  build:
    context: .
    dockerfile: deploy/Dockerfile
  depends_on:
    kafka:
      condition: service_healthy
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: on-failure
  stop_grace_period: 90s

services:
  kafka:
    image: apache/kafka:4.4.0
    ports:
      - "127.0.0.1:9092:9092"
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: /opt/kafka/bin/kafka-broker-api-versions.sh --bootstrap-server kafka:19092
      interval: 10s
      timeout: 20s
      retries: 12

  worker:
    <<: *streamproc
    deploy:
      replicas: 2
    environment:
      <<: *stream
      STREAMPROC_WEB_HOST: 0.0.0.0
      STREAMPROC_WEB_PAGE: "true"  # the page shows real points; the port is published only on loopback
      STREAMPROC_WEB_ALLOWED_HOSTS: worker
    ports:
      - "127.0.0.1::6066"
    volumes:
      - kernels:/var/cache/streamproc
      - /var/lib/streamproc  # a table's index, since the root is read-only
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:6066/readyz')"]
      interval: 10s
      start_period: 60s

  producer:
    <<: *streamproc
    entrypoint: [python, /opt/demo-producer.py]
    environment: *stream

volumes:
  kafka:
  kernels:
