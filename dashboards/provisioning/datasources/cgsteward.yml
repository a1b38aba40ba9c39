# For /etc/grafana/provisioning/datasources, only if Grafana does not know your Prometheus yet.
apiVersion: 1
datasources:
  - name: Prometheus for cgsteward
    type: prometheus
    access: proxy
    url: http://localhost:9090
    jsonData:
      timeInterval: 30s # the scrape interval
