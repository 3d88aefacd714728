# On a CPU:          docker compose up
# On a GPU:          docker compose up demur-gpu
# Three replicas:    docker compose up proxy      (first make its two files under `secrets`)
# A watched folder:  docker compose up watcher    (see docs/watching.md)
# Your own bundles:  MODELS=$PWD/my-store docker compose up
# The first start prints an admin key. Sign in with it at http://127.0.0.1:8000.

x-locked-down: &locked-down
  read_only: true
  tmpfs: ["/tmp"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Longer than DEMUR_SHUTDOWN_SECONDS, so that the work in flight is finished.
  stop_grace_period: 40s

x-models: &models
  type: bind
  source: ${MODELS:-./model_store}
  target: ${MODELS:-/models}
  read_only: true

x-store: &store
  # Empty means the shipped store, which has a default model.
  DEMUR_MODEL_STORE: ${MODELS:-}
  DEMUR_DEFAULT_MODEL: ${DEMUR_DEFAULT_MODEL:-}
  # The store is mounted read-only.
  DEMUR_VERSIONS_DIR: /data/versions

x-alone: &alone
  <<: *locked-down
  # Before Docker 28, a machine's neighbours can reach this port too, so it needs keys.
  ports: ["127.0.0.1:8000:8000"]
  environment:
    <<: *store
    # The name by which the watcher calls.
    DEMUR_ALLOWED_HOSTS: demur
  volumes: ["data:/data", *models]

services:
  demur:
    <<: *alone
    build: { context: ., target: cpu }

  demur-gpu:
    <<: *alone
    profiles: [gpu]
    build: { context: ., target: gpu }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  watcher:
    <<: *locked-down
    profiles: [watch]
    build: { context: ., target: cpu }
    # It must be able to read the one folder and the key, and to write to the other folder.
    user: ${WATCH_USER:-10001}
    entrypoint: [sh, -c, 'DEMUR_API_KEY="$$(cat /run/secrets/watch-key)" exec demur "$$@"', "-"]
    command: [watch, /incoming, --url, "http://demur:8000", --out, /watched]
    secrets: [watch-key]
    volumes: ["${WATCH_FOLDER:-./incoming}:/incoming:ro", "${WATCH_OUT:-./watched}:/watched"]
    # The image's own check asks a server.
    healthcheck: { disable: true }
    depends_on: [demur]

  proxy:
    <<: *locked-down
    profiles: [cluster]
    image: nginx:1.28-alpine
    user: nginx
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["./deploy/nginx.conf:/etc/nginx/nginx.conf:ro"]
    depends_on:
      replica: { condition: service_healthy }

  replica:
    <<: *locked-down
    profiles: [cluster]
    build: { context: ., target: cpu }
    deploy: { replicas: 3 }
    environment:
      <<: *store
      DEMUR_DATABASE: postgresql://demur@postgres/demur
      DEMUR_ADMIN_KEY_FILE: /run/secrets/admin-key
      DEMUR_ALLOWED_HOSTS: ${DEMUR_ALLOWED_HOSTS:-}
      DEMUR_LOG_FORMAT: json
    entrypoint: [sh, -c, 'PGPASSWORD="$$(cat /run/secrets/database-password)" exec demur "$$@"', "-"]
    command: [serve]
    secrets: [admin-key, database-password]
    volumes: ["shared:/data", *models]
    depends_on:
      postgres: { condition: service_healthy }

  postgres:
    profiles: [cluster]
    image: postgres:17
    environment:
      POSTGRES_USER: demur
      POSTGRES_PASSWORD_FILE: /run/secrets/database-password
    secrets: [database-password]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that first sets the database up listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, demur]
      interval: 5s
      retries: 12
    restart: unless-stopped

secrets:
  admin-key: { file: ./secrets/admin-key }
  watch-key: { file: ./secrets/watch-key }
  database-password: { file: ./secrets/database-password }

volumes:
  data:
  shared:
  postgres:
