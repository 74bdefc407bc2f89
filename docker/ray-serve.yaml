# serve run docker/ray-serve.yaml
# GAITDEF_DATABASE_URL, GAITDEF_API_KEY and GAITDEF_MQTT_URL belong in the environment of `ray start`: Ray displays
# this file.
http_options:
  host: 127.0.0.1
  port: 8000
logging_config:
  enable_access_log: false # URLs hold subject ids
applications:
  - name: gaitdef
    import_path: gaitdef.service.http.ray_serve:app
    runtime_env:
      env_vars:
        GAITDEF_DEVICE: cuda
        OPENBLAS_NUM_THREADS: "1"
    deployments:
      - name: gaitdef
        num_replicas: 2 # the number of GPUs
        max_queued_requests: 256
        graceful_shutdown_timeout_s: 60
        ray_actor_options:
          num_gpus: 1
          num_cpus: 2
