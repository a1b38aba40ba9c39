# For `promtool test rules`: the recording rules that do more than add up.
rule_files: [../recording-rules.yml, ../alert-rules.yml]
group_eval_order: [cgsteward.alerts, cgsteward.records, cgsteward.forecast]

tests:
  # n1 takes an id a second, n2 is level, and n3 is being cleaned.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_memcg_live{instance="n1"}', values: 935+60x10}
      - {series: 'cgsteward_memcg_live{instance="n2"}', values: 900x10}
      - {series: 'cgsteward_memcg_live{instance="n3"}', values: 900-60x10}
      - {series: 'cgsteward_memcg_limit{instance="n1"}', values: 65535x10}
      - {series: 'cgsteward_memcg_limit{instance="n2"}', values: 65535x10}
      - {series: 'cgsteward_memcg_limit{instance="n3"}', values: 65535x10}
    promql_expr_test:
      - expr: round(instance:cgsteward_memcg_ids:seconds_left)
        eval_time: 10m
        exp_samples: [{labels: '{instance="n1"}', value: 64000}]

  # n1 has two alerts, one of them at both severities. The alert on config is no node's.
  - interval: 1m
    input_series:
      - {series: 'up{job="cgsteward", instance="n1"}', values: 1x60}
      - {series: 'up{job="cgsteward", instance="n2"}', values: 1x60}
      - {series: 'cgsteward_findings{instance="n1", kind="escaped"}', values: 0x39 1x20}
      - {series: 'cgsteward_findings{instance="n2", kind="config"}', values: 1x60}
      - {series: 'cgsteward_mkdir_failures_total{instance="n1", errno="ENOSPC"}', values: 0x39 1+1x20}
      - {series: 'cgsteward_mkdir_failures_total{instance="n1", errno="EAGAIN"}', values: 0x39 1+1x20}
    promql_expr_test:
      - expr: fleet:cgsteward_nodes_alerting:count + 0
        eval_time: 35m
        exp_samples: [{labels: '{}', value: 0}]
      - expr: fleet:cgsteward_nodes_alerting:count + 0
        eval_time: 55m
        exp_samples: [{labels: '{}', value: 1}]
      - expr: instance_alertname:cgsteward_alerts:severity + 0
        eval_time: 55m
        exp_samples:
          - {labels: '{instance="n1", alertname="CgstewardMkdirFailing"}', value: 2}
          - {labels: '{instance="n1", alertname="CgstewardTaskEscaped"}', value: 1}
