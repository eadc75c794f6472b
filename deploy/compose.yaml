# Two servers and a Celery worker, on PostgreSQL and Redis. Generate the secrets once, and keep them:
#
#   cd deploy
#   (umask 077; cat > .env) <<END
#   DAGS=../examples
#   POSTGRES_PASSWORD=$(openssl rand -hex 24)
#   REDIS_PASSWORD=$(openssl rand -hex 24)
#   FERNET_KEY=$(openssl rand -base64 32 | tr +/ -_)
#   END
#   docker compose up --build
#
# The first server to start prints the admin's password.
name: windward

x-windward: &windward
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  restart: unless-stopped

x-broker: &broker
  WINDWARD__CELERY__BROKER_URL: redis://:${REDIS_PASSWORD:?see the top of compose.yaml}@redis:6379/0

x-settings: &settings
  <<: *broker
  WINDWARD__API__HOST: 0.0.0.0
  WINDWARD__CORE__EXECUTOR: CeleryExecutor
  WINDWARD__CORE__FERNET_KEY: ${FERNET_KEY:?see the top of compose.yaml}
  WINDWARD__DATABASE__SQL_ALCHEMY_CONN: postgresql://windward:${POSTGRES_PASSWORD:?see the top of compose.yaml}@postgres/windward

x-server: &server
  <<: *windward
  volumes:
    - type: bind
      source: ${DAGS:?set it to your DAG folder}
      target: /opt/windward/dags
      read_only: true
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health', timeout=8)"]
    interval: 10s
    timeout: 10s
    start_period: 60s
  stop_grace_period: 20s

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: windward
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?see the top of compose.yaml}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Check over TCP, because PostgreSQL does not listen on TCP until it has created the database.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, windward]
      interval: 2s
      retries: 30

  # Redis needs no persistence, because Windward sends a lost message again.
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?see the top of compose.yaml}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?see the top of compose.yaml}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep PONG]
      interval: 2s
      retries: 30

  server-1:
    <<: *server
    environment:
      <<: *settings
      WINDWARD__API__BASE_URL: http://server-1:8080
    ports: ["127.0.0.1:8080:8080"]

  server-2:
    <<: *server
    environment:
      <<: *settings
      WINDWARD__API__BASE_URL: http://server-2:8080
    ports: ["127.0.0.1:8081:8080"]

  # The worker fetches the code from server-1, and discovers server-2 through it. For more workers, add --scale worker=3.
  worker:
    <<: *windward
    command: [windward, celery, worker]
    environment:
      <<: *broker
      WINDWARD__API__BASE_URL: http://server-1:8080
    depends_on:
      server-1: {condition: service_healthy}
    # The time for running tasks to finish. A task that takes longer is killed, which uses a try.
    stop_grace_period: 10m

volumes:
  database:
