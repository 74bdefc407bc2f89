# Replicas on PostgreSQL, behind HAProxy: docker compose -f compose.yaml -f compose.replicas.yaml up
services:
  gaitdef:
    environment:
      GAITDEF_API_KEY: ${GAITDEF_API_KEY:?make one with openssl rand -hex 32}
      GAITDEF_DATABASE_URL: postgresql://gaitdef@postgres/gaitdef
      PGPASSWORD: &password ${POSTGRES_PASSWORD:?make one with openssl rand -hex 32}
    ports: !reset []
    volumes: !override
      - recordings:/data/recordings # any replica may run a job that another received
    networks: [default, database]
    depends_on:
      postgres:
        condition: service_healthy
    deploy:
      replicas: ${GAITDEF_REPLICAS:-2}

  postgres:
    image: postgres:17-bookworm
    environment:
      POSTGRES_USER: gaitdef
      POSTGRES_PASSWORD: *password
    volumes:
      - postgres:/var/lib/postgresql/data
    networks: [database]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, gaitdef] # not the socket, which is up during set-up too
      interval: 2s
      start_period: 120s
    shm_size: 256m
    restart: unless-stopped
    logging:
      driver: local

  proxy:
    image: haproxy:3.2-alpine
    ports:
      - 127.0.0.1:${GAITDEF_PORT:-8000}:8000
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_signal: SIGUSR1 # which lets requests in progress finish
    stop_grace_period: 70s # as long as the replicas get
    restart: unless-stopped
    logging:
      driver: local

networks:
  database:
    internal: true

volumes:
  recordings:
  postgres:
