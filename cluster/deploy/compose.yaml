# MLflow on PostgreSQL, with MinIO as the S3 store for its artifacts and, in the bucket `vitrail`, for data and runs.
#   printf 'POSTGRES_PASSWORD=%s\nMINIO_PASSWORD=%s\n' $(openssl rand -hex 16) $(openssl rand -hex 16) > .env
#   docker compose up -d
# MLflow has no password, so ports are published on loopback only. Reach them through SSH or an authenticating proxy.
name: vitrail
services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -U, mlflow], interval: 2s, retries: 30}

  minio:
    build:  # MinIO has ended its free images, and withdrawn them from Docker Hub
      dockerfile_inline: |
        FROM condaforge/miniforge3
        RUN conda install --yes --quiet minio-server=2025.01.20.14.49.07 && conda clean --all --yes
    restart: unless-stopped
    entrypoint: [sh, -c, "mkdir -p /data/mlflow /data/vitrail && exec minio server /data"]
    environment:
      MINIO_ROOT_USER: vitrail
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?set it in .env}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: [minio:/data]

  mlflow:
    build:
      dockerfile_inline: |
        FROM python:3.11-slim
        RUN pip install --no-cache-dir "mlflow>=3.18,<4" boto3 psycopg2-binary
    restart: unless-stopped
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers 2
      --backend-store-uri postgresql+psycopg2://mlflow@postgres/mlflow --artifacts-destination s3://mlflow
      --allowed-hosts localhost:*,127.0.0.1:*,mlflow:5000
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      AWS_ACCESS_KEY_ID: vitrail
      AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD:?set it in .env}
      MLFLOW_S3_ENDPOINT_URL: http://minio:9000
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      minio: {condition: service_started}

volumes: {postgres: {}, minio: {}}
