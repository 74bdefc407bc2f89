# One GPU, SQLite, on 127.0.0.1:8000. The admin key: docker compose exec gaitdef cat /data/admin.key
name: gaitdef

services:
  gaitdef:
    image: gaitdef:gpu
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: gpu
    command: [serve, --host, 0.0.0.0, --workers, "${GAITDEF_WORKERS:-1}"]
    environment:
      GAITDEF_API_KEY: ${GAITDEF_API_KEY:-}
      GAITDEF_MQTT_URL: ${GAITDEF_MQTT_URL:-}
      GAITDEF_SIGHTING_DAYS: ${GAITDEF_SIGHTING_DAYS:-}
    ports:
      - 127.0.0.1:${GAITDEF_PORT:-8000}:8000
    volumes:
      - data:/data
    tmpfs:
      - /tmp
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      core: 0 # a core dump would hold walks and names
    init: true
    restart: unless-stopped
    stop_grace_period: 70s # requests in progress get 60
    logging:
      driver: local # which rotates
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

volumes:
  data:
