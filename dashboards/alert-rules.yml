# Each alert links to its section of runbooks.md, as installed. To link to a copy on the web, set the
# external label `cgsteward_docs` in prometheus.yml to the URL of the directory that holds it.
groups:
  - name: cgsteward.alerts
    interval: 1m
    rules:
      - alert: CgstewardStrayProcesses
        expr: cgsteward_findings{kind="stray"} > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Processes on {{ $labels.instance }} have lost their supervisor
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#stray'

      - alert: CgstewardStuckProcesses
        expr: cgsteward_findings{kind="stuck"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Processes on {{ $labels.instance }} have outlived a kill
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#stuck'

      - alert: CgstewardOrphans
        expr: cgsteward_findings{kind="orphan"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Processes on {{ $labels.instance }} have outlived their job
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#orphan'

      - alert: CgstewardOutsideJob
        expr: cgsteward_findings{kind="outside_job"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A user with no job has processes on {{ $labels.instance }}
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#outside_job'

      - alert: CgstewardDeviceHeld
        expr: cgsteward_findings{kind="device_held"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A device on {{ $labels.instance }} is held by a process that it was not given to
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#device_held'

      - alert: CgstewardDeviceUnfenced
        expr: cgsteward_findings{kind="device_unfenced"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job on {{ $labels.instance }} is not kept to its own devices
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#device_unfenced'

      - alert: CgstewardLeftoverMemory
        expr: cgsteward_findings{kind="leftover_memory"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An ended job's files still take memory on {{ $labels.instance }}
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#leftover_memory'

      - alert: CgstewardUserLeftovers
        expr: cgsteward_findings{kind=~"leftover_ipc|leftover_files|leftover_mount"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A user with no job still has {{ $labels.kind }} on {{ $labels.instance }}
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#what-a-user-left'

      - alert: CgstewardHungScript
        expr: cgsteward_findings{kind="hung_script"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A Prolog or an Epilog does not end on {{ $labels.instance }}
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#hung_script'

      - alert: CgstewardMemoryShort
        expr: cgsteward_findings{kind="memory_short"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has less memory for jobs than its scheduler may hand out'
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#memory_short'

      - alert: CgstewardControllerMissing
        expr: cgsteward_findings{kind="controller_missing"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A cgroup controller that the scheduler needs is off on {{ $labels.instance }}
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#controller_missing'

      - alert: CgstewardTaskEscaped
        expr: cgsteward_findings{kind="escaped"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A task on {{ $labels.instance }} was moved out of its job
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#escaped'

      - alert: CgstewardPartialAttach
        expr: cgsteward_findings{kind="partial_attach"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A task on {{ $labels.instance }} is missing from a cgroup of its job
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#partial_attach'

      - alert: CgstewardUnlimited
        expr: cgsteward_findings{kind="unlimited"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A limit that the config asks for is not in force on {{ $labels.instance }}
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#unlimited'

      - alert: CgstewardPhantomAllocation
        expr: cgsteward_findings{kind="phantom_allocation"} > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Slurm has booked resources on {{ $labels.instance }} that no job holds
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#phantom_allocation'

      - alert: CgstewardKernelMemoryPressure
        expr: cgsteward_findings{kind="kmem_pressure"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Memory cgroups are piling up on {{ $labels.instance }}
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#kmem_pressure'

      # Nodes share their settings, so this is one alert for all of them.
      - alert: CgstewardRiskyConfig
        expr: count(cgsteward_findings{kind="config"} > 0)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'Nodes with a setting that is known to leak or fail: {{ $value }}'
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#config'

      - alert: CgstewardLeakGrowing
        expr: >
          instance:cgsteward_leaked_cgroups:sum >= 100
          and instance:cgsteward_leaked_cgroups:sum > min_over_time(instance:cgsteward_leaked_cgroups:sum[6h])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has {{ $value }} leaked cgroups, and they are growing'
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#leaked'

      # A burst of small jobs looks like a trend too, so a quarter of the ids must be in use.
      - alert: CgstewardIdsRunningOut
        expr: >
          instance:cgsteward_memcg_ids:seconds_left < 24 * 3600
          and instance:cgsteward_memcg_ids:ratio > 0.25
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} is on course to run out of memory cgroup ids within a day'
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#ids-running-out'

      # Drivers take their memory in the first hours after a boot, so the kernel must have a tenth of it.
      - alert: CgstewardKernelMemoryGrowing
        expr: >
          instance:cgsteward_kernel_memory:seconds_left < 7 * 24 * 3600
          and instance:cgsteward_kernel_memory:ratio > 0.1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: The kernel on {{ $labels.instance }} is on course to hold half of the memory within a week
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#growing-kernel-memory'

      # A job that meets its own limit is no fault of the node's.
      - alert: CgstewardNodeOutOfMemory
        expr: increase(cgsteward_node_oom_kills_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} ran out of memory, and the OOM killer ended a process'
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#node-out-of-memory'

      # `other` is mostly EEXIST, which is routine. A job can cause EAGAIN or ENOMEM with a limit of its own.
      - alert: CgstewardMkdirFailing
        expr: increase(cgsteward_mkdir_failures_total{errno!="other"}[15m]) > 0
        labels: {severity: '{{ if eq $labels.errno "ENOSPC" }}critical{{ else }}warning{{ end }}'}
        annotations:
          summary: A cgroup mkdir on {{ $labels.instance }} failed with {{ $labels.errno }}
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#failed-mkdirs'

      - alert: CgstewardEventsLost
        expr: increase(cgsteward_events_lost_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: cgsteward on {{ $labels.instance }} has lost kernel events
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#lost-events'

      - alert: CgstewardProbeDetached
        expr: count without (probe) (cgsteward_probe_attached == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'eBPF probes that are not attached on {{ $labels.instance }}: {{ $value }}'
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#detached-probe'

      - alert: CgstewardBlind
        expr: cgsteward_blind > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'cgsteward on {{ $labels.instance }} may miss a fault, or not repair it: {{ $labels.cause }}'
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#blind-daemon'

      - alert: CgstewardAuditFailing
        expr: increase(cgsteward_audit_failures_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: cgsteward on {{ $labels.instance }} cannot write its audit log, and so repairs nothing
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#audit-log-failing'

      - alert: CgstewardReloadFailed
        expr: cgsteward_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: cgsteward on {{ $labels.instance }} refused its new config, and runs with the old
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#failed-reload'

      - alert: CgstewardDown
        expr: up{job="cgsteward"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape cgsteward on {{ $labels.instance }}
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#daemon-down'

      - alert: CgstewardNotScraped
        expr: absent(up{job="cgsteward"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Prometheus has no target in a job named cgsteward
          runbook_url: '{{ or $externalLabels.cgsteward_docs "file:///usr/share/doc/cgsteward" }}/runbooks.md#nothing-scraped'
