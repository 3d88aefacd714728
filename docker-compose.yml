# On a CPU:  docker compose up
# On a GPU:  docker compose up demur-gpu

x-demur: &demur
  # Keys are off only because nothing but this machine can reach the port.
  ports: ["127.0.0.1:8000:8000"]
  environment:
    DEMUR_KEYS: "off"
  volumes: ["data:/data"]
  read_only: true
  tmpfs: ["/tmp"]
  cap_drop: [ALL]
  restart: unless-stopped

services:
  demur:
    <<: *demur
    build: { context: ., target: cpu }

  demur-gpu:
    <<: *demur
    profiles: [gpu]
    build: { context: ., target: gpu }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

volumes:
  data:
