# For /etc/grafana/provisioning/dashboards. Grafana loads each JSON file under `path`.
apiVersion: 1
providers:
  - name: cgsteward
    folder: cgsteward
    type: file
    options:
      path: /usr/share/cgsteward/dashboards
