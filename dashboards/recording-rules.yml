# What the fleet dashboard reads. A `fleet:` rule has a few series however many nodes there are, so
# graphs use those. An `instance` rule has series for each node, which tables read at one instant.
groups:
  - name: cgsteward.records
    interval: 1m
    rules:
      - record: instance:cgsteward_leaked_cgroups:sum
        expr: sum without (scheduler, hierarchy) (cgsteward_leaked_cgroups)
      - record: instance:cgsteward_memcg_dying:sum
        expr: sum without (owner) (cgsteward_memcg_dying)
      - record: instance:cgsteward_memcg_dying_pinned_bytes:sum
        expr: sum without (owner) (cgsteward_memcg_dying_pinned_bytes)
      - record: instance:cgsteward_memcg_ids:ratio
        expr: cgsteward_memcg_live / cgsteward_memcg_limit
      - record: instance:cgsteward_memory:total_bytes
        expr: sum without (kind) (cgsteward_memory_kind_bytes)
      - record: instance:cgsteward_kernel_memory:ratio
        expr: cgsteward_memory_kernel_unreclaimable_bytes / instance:cgsteward_memory:total_bytes

      # These two have series only for nodes with something wrong. A critical alert is 2, others 1.
      - record: instance_kind:cgsteward_findings:nonzero
        expr: cgsteward_findings > 0
      - record: instance_alertname:cgsteward_alerts:severity
        expr: >
          2 * group by (instance, alertname) (ALERTS{alertname=~"Cgsteward.+", alertstate="firing", instance!="", severity="critical"})
          or group by (instance, alertname) (ALERTS{alertname=~"Cgsteward.+", alertstate="firing", instance!=""})

      - record: fleet:cgsteward_nodes_up:count
        expr: sum(up{job="cgsteward"})
      - record: fleet:cgsteward_nodes_down:count
        expr: sum(1 - up{job="cgsteward"})
      - record: fleet:cgsteward_nodes_alerting:count
        expr: count(group by (instance) (instance_alertname:cgsteward_alerts:severity)) or 0 * fleet:cgsteward_nodes_up:count
      - record: fleet:cgsteward_nodes_losing_events:count
        expr: sum(increase(cgsteward_events_lost_total[5m]) > bool 0)
      - record: fleet:cgsteward_probes_detached:count
        expr: sum by (probe) (1 - cgsteward_probe_attached)
      - record: fleet:cgsteward_enforcing:sum
        expr: sum by (action) (cgsteward_enforcing)
      - record: fleet:cgsteward_findings:sum
        expr: sum by (kind) (cgsteward_findings)
      - record: fleet:cgsteward_jobs_running:sum
        expr: sum by (scheduler) (cgsteward_jobs{state="running"})
      - record: fleet:cgsteward_devices:sum
        expr: sum by (state) (cgsteward_devices)
      - record: fleet:cgsteward_leaked_cgroups:sum
        expr: sum by (scheduler) (cgsteward_leaked_cgroups)
      - record: fleet:cgsteward_memcg_dying:sum
        expr: sum(instance:cgsteward_memcg_dying:sum)
      - record: fleet:cgsteward_memcg_dying_pinned_bytes:sum
        expr: sum(instance:cgsteward_memcg_dying_pinned_bytes:sum)
      - record: fleet:cgsteward_memcg_ids:max_ratio
        expr: max(instance:cgsteward_memcg_ids:ratio)
      - record: fleet:cgsteward_repairs:rate5m
        expr: sum by (action, result) (rate(cgsteward_repairs_total[5m]))
      - record: fleet:cgsteward_oom_kills:rate5m
        expr: sum by (scheduler) (rate(cgsteward_oom_kills_total[5m]))
      - record: fleet:cgsteward_node_oom_kills:rate5m
        expr: sum(rate(cgsteward_node_oom_kills_total[5m]))
      - record: fleet:cgsteward_mkdir_failures:rate5m
        expr: sum by (errno) (rate(cgsteward_mkdir_failures_total{errno!="other"}[5m]))

  # This reads six hours of every node, so it runs less often.
  - name: cgsteward.forecast
    interval: 2m
    rules:
      # Absent for a node whose count is level or falling.
      - record: instance:cgsteward_memcg_ids:seconds_left
        expr: (cgsteward_memcg_limit - cgsteward_memcg_live) / (deriv(cgsteward_memcg_live[6h]) > 0)
      # Until the kernel has half of the node's memory. It is negative from then on.
      - record: instance:cgsteward_kernel_memory:seconds_left
        expr: >
          (instance:cgsteward_memory:total_bytes / 2 - cgsteward_memory_kernel_unreclaimable_bytes)
          / (deriv(cgsteward_memory_kernel_unreclaimable_bytes[6h]) > 0)
