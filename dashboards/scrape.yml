# For prometheus.yml. On each node, let the daemon listen beyond loopback:
#
#   cgsteward daemon --web.listen-address :10906
#
# The rules and the dashboards expect the job to be named cgsteward. If the daemon has a
# --web.config.file with TLS, client certificates or basic auth, uncomment the lines that it needs.
rule_files:
  - /etc/prometheus/cgsteward/recording-rules.yml
  - /etc/prometheus/cgsteward/alert-rules.yml

scrape_configs:
  - job_name: cgsteward
    scrape_interval: 30s
    static_configs:
      - targets: ["node001:10906", "node002:10906"]
    # scheme: https
    # tls_config:
    #   ca_file: /etc/prometheus/cgsteward/ca.crt
    #   cert_file: /etc/prometheus/cgsteward/client.crt
    #   key_file: /etc/prometheus/cgsteward/client.key
    # basic_auth:
    #   username: prometheus
    #   password_file: /etc/prometheus/cgsteward/password
