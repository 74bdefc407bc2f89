# For a host with no GPU: docker compose -f compose.yaml -f compose.cpu.yaml up
services:
  gaitdef:
    image: gaitdef:cpu
    build:
      target: cpu
    deploy:
      resources: !reset {}
