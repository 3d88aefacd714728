# serve deploy deploy/ray-serve.yaml
# Every node needs Demur with its `ray` extra, and DEMUR_DATABASE set when Ray is started on it.
http_options:
  # Ray's proxy holds an upload of any size, so put one that limits them in front of it.
  host: 127.0.0.1
  port: 8000

applications:
  - name: demur
    import_path: demur.cluster:application
    # Any of Demur's settings, by the name of its variable in lower case and without DEMUR_.
    args:
      log_format: json
    deployments:
      - name: Demur
        max_ongoing_requests: 64
        # Past this many waiting at the proxy, callers get a 503.
        max_queued_requests: 256
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          target_ongoing_requests: 8
        ray_actor_options:
          num_cpus: 1
          # 0.25 puts four replicas on each GPU.
          num_gpus: 0
