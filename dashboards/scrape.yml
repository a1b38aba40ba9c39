# For prometheus.yml. On each node, let the daemon listen beyond loopback:
#
#   cgsteward daemon --web.listen-address :10906
scrape_configs:
  - job_name: cgsteward
    static_configs:
      - targets: ["node001:10906", "node002:10906"]
