# The smallest Prometheus configuration for one machine that runs all the daemons.
# Leave out the rules and the job of those that you do not run.
global:
  scrape_interval: 15s
rule_files:
  - alerts.yml
  - placement-alerts.yml
scrape_configs:
  - job_name: reserver
    static_configs:
      - targets:
          - 127.0.0.1:9471  # reserver-worker
          - 127.0.0.1:9472  # reserver-cleanup
          - 127.0.0.1:9473  # reserver-compute
  - job_name: reserver-placement
    static_configs:
      - targets:
          - 127.0.0.1:9474
