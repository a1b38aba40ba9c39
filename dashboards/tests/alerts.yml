# For `promtool test rules`. Samples are a minute apart, and `1x9` is ten of them.
rule_files: [../recording-rules.yml, ../alert-rules.yml]
group_eval_order: [cgsteward.records, cgsteward.forecast, cgsteward.alerts]

tests:
  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="orphan"}', values: 0x9 1x19 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="orphan"}', values: 0x9 1x8 0x40}
    alert_rule_test:
      - {alertname: CgstewardOrphans, eval_time: 18m, exp_alerts: []} # too new
      - {alertname: CgstewardOrphans, eval_time: 35m, exp_alerts: []} # repaired
      - alertname: CgstewardOrphans
        eval_time: 22m
        exp_alerts:
          - exp_labels: {instance: n1, kind: orphan, severity: warning}
            exp_annotations:
              summary: Processes on n1 have outlived their job
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#orphan

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="outside_job"}', values: 0x9 1x24 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="outside_job"}', values: 0x9 1x13 0x40}
    alert_rule_test:
      - {alertname: CgstewardOutsideJob, eval_time: 23m, exp_alerts: []} # too new
      - {alertname: CgstewardOutsideJob, eval_time: 40m, exp_alerts: []} # repaired
      - alertname: CgstewardOutsideJob
        eval_time: 27m
        exp_alerts:
          - exp_labels: {instance: n1, kind: outside_job, severity: warning}
            exp_annotations:
              summary: A user with no job has processes on n1
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#outside_job

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="device_held"}', values: 0x9 1x14 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="device_held"}', values: 0x9 1x3 0x40}
    alert_rule_test:
      - {alertname: CgstewardDeviceHeld, eval_time: 13m, exp_alerts: []} # too new
      - {alertname: CgstewardDeviceHeld, eval_time: 30m, exp_alerts: []} # repaired
      - alertname: CgstewardDeviceHeld
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: n1, kind: device_held, severity: warning}
            exp_annotations:
              summary: A device on n1 is held by a process that it was not given to
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#device_held

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="device_unfenced"}', values: 0x9 1x14 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="device_unfenced"}', values: 0x9 1x3 0x40}
    alert_rule_test:
      - {alertname: CgstewardDeviceUnfenced, eval_time: 13m, exp_alerts: []} # too new
      - {alertname: CgstewardDeviceUnfenced, eval_time: 30m, exp_alerts: []} # repaired
      - alertname: CgstewardDeviceUnfenced
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: n1, kind: device_unfenced, severity: warning}
            exp_annotations:
              summary: A job on n1 is not kept to its own devices
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#device_unfenced

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="leftover_memory"}', values: 0x9 1x24 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="leftover_memory"}', values: 0x9 1x11 0x40}
    alert_rule_test:
      - {alertname: CgstewardLeftoverMemory, eval_time: 23m, exp_alerts: []} # too new
      - {alertname: CgstewardLeftoverMemory, eval_time: 40m, exp_alerts: []} # purged
      - alertname: CgstewardLeftoverMemory
        eval_time: 27m
        exp_alerts:
          - exp_labels: {instance: n1, kind: leftover_memory, severity: warning}
            exp_annotations:
              summary: An ended job's files still take memory on n1
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#leftover_memory

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="leftover_files"}', values: 0x9 1x39 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="leftover_files"}', values: 0x9 1x26 0x40}
    alert_rule_test:
      - {alertname: CgstewardUserLeftovers, eval_time: 38m, exp_alerts: []} # too new
      - {alertname: CgstewardUserLeftovers, eval_time: 55m, exp_alerts: []} # gone
      - alertname: CgstewardUserLeftovers
        eval_time: 42m
        exp_alerts:
          - exp_labels: {instance: n1, kind: leftover_files, severity: warning}
            exp_annotations:
              summary: A user with no job still has leftover_files on n1
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#what-a-user-left

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="hung_script"}', values: 0x9 1x24 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="hung_script"}', values: 0x9 1x11 0x40}
    alert_rule_test:
      - {alertname: CgstewardHungScript, eval_time: 23m, exp_alerts: []} # too new
      - {alertname: CgstewardHungScript, eval_time: 40m, exp_alerts: []} # gone
      - alertname: CgstewardHungScript
        eval_time: 27m
        exp_alerts:
          - exp_labels: {instance: n1, kind: hung_script, severity: warning}
            exp_annotations:
              summary: A Prolog or an Epilog does not end on n1
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#hung_script

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="stray"}', values: 0x9 1x19 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="stray"}', values: 0x9 1x8 0x40}
    alert_rule_test:
      - {alertname: CgstewardStrayProcesses, eval_time: 18m, exp_alerts: []} # too new
      - {alertname: CgstewardStrayProcesses, eval_time: 35m, exp_alerts: []} # repaired
      - alertname: CgstewardStrayProcesses
        eval_time: 22m
        exp_alerts:
          - exp_labels: {instance: n1, kind: stray, severity: critical}
            exp_annotations:
              summary: Processes on n1 have lost their supervisor
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#stray

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="stuck"}', values: 0x9 1x14 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="stuck"}', values: 0x9 1x3 0x40}
    alert_rule_test:
      - {alertname: CgstewardStuckProcesses, eval_time: 13m, exp_alerts: []} # too new
      - {alertname: CgstewardStuckProcesses, eval_time: 30m, exp_alerts: []} # repaired
      - alertname: CgstewardStuckProcesses
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: n1, kind: stuck, severity: critical}
            exp_annotations:
              summary: Processes on n1 have outlived a kill
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#stuck

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="controller_missing"}', values: 0x9 1x14 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="controller_missing"}', values: 0x9 1x3 0x40}
    alert_rule_test:
      - {alertname: CgstewardControllerMissing, eval_time: 13m, exp_alerts: []} # too new
      - {alertname: CgstewardControllerMissing, eval_time: 30m, exp_alerts: []} # repaired
      - alertname: CgstewardControllerMissing
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: n1, kind: controller_missing, severity: critical}
            exp_annotations:
              summary: A cgroup controller that the scheduler needs is off on n1
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#controller_missing

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="escaped"}', values: 0x9 1x14 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="escaped"}', values: 0x9 1x3 0x40}
    alert_rule_test:
      - {alertname: CgstewardTaskEscaped, eval_time: 13m, exp_alerts: []} # too new
      - {alertname: CgstewardTaskEscaped, eval_time: 30m, exp_alerts: []} # repaired
      - alertname: CgstewardTaskEscaped
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: n1, kind: escaped, severity: warning}
            exp_annotations:
              summary: A task on n1 was moved out of its job
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#escaped

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="partial_attach"}', values: 0x9 1x14 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="partial_attach"}', values: 0x9 1x3 0x40}
    alert_rule_test:
      - {alertname: CgstewardPartialAttach, eval_time: 13m, exp_alerts: []} # too new
      - {alertname: CgstewardPartialAttach, eval_time: 30m, exp_alerts: []} # repaired
      - alertname: CgstewardPartialAttach
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: n1, kind: partial_attach, severity: warning}
            exp_annotations:
              summary: A task on n1 is missing from a cgroup of its job
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#partial_attach

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="unlimited"}', values: 0x9 1x14 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="unlimited"}', values: 0x9 1x3 0x40}
    alert_rule_test:
      - {alertname: CgstewardUnlimited, eval_time: 13m, exp_alerts: []} # too new
      - {alertname: CgstewardUnlimited, eval_time: 30m, exp_alerts: []} # repaired
      - alertname: CgstewardUnlimited
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: n1, kind: unlimited, severity: warning}
            exp_annotations:
              summary: A limit that the config asks for is not in force on n1
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#unlimited

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="phantom_allocation"}', values: 0x9 1x29 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="phantom_allocation"}', values: 0x9 1x18 0x40}
    alert_rule_test:
      - {alertname: CgstewardPhantomAllocation, eval_time: 28m, exp_alerts: []} # too new
      - {alertname: CgstewardPhantomAllocation, eval_time: 45m, exp_alerts: []} # repaired
      - alertname: CgstewardPhantomAllocation
        eval_time: 32m
        exp_alerts:
          - exp_labels: {instance: n1, kind: phantom_allocation, severity: warning}
            exp_annotations:
              summary: Slurm has booked resources on n1 that no job holds
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#phantom_allocation

  # On n2 it does not last.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="kmem_pressure"}', values: 0x9 1x24 0x20}
      - {series: 'cgsteward_findings{instance="n2", kind="kmem_pressure"}', values: 0x9 1x13 0x40}
    alert_rule_test:
      - {alertname: CgstewardKernelMemoryPressure, eval_time: 23m, exp_alerts: []} # too new
      - {alertname: CgstewardKernelMemoryPressure, eval_time: 40m, exp_alerts: []} # repaired
      - alertname: CgstewardKernelMemoryPressure
        eval_time: 27m
        exp_alerts:
          - exp_labels: {instance: n1, kind: kmem_pressure, severity: warning}
            exp_annotations:
              summary: Memory cgroups are piling up on n1
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#kmem_pressure

  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="config"}', values: 0x39 3x40}
      - {series: 'cgsteward_findings{instance="n2", kind="config"}', values: 0x39 1x40}
      - {series: 'cgsteward_findings{instance="n3", kind="config"}', values: 0x80}
    alert_rule_test:
      - {alertname: CgstewardRiskyConfig, eval_time: 35m, exp_alerts: []} # none has one
      - alertname: CgstewardRiskyConfig
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 'Nodes with a setting that is known to leak or fail: 2'
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#config

  # n2 has many that do not grow, n3 has few, and on n4 they are removed.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_leaked_cgroups{instance="n1", scheduler="slurm", hierarchy="memory"}', values: 0+1x60 60x400}
      - {series: 'cgsteward_leaked_cgroups{instance="n1", scheduler="slurm", hierarchy="freezer"}', values: 0+1x60 60x400}
      - {series: 'cgsteward_leaked_cgroups{instance="n2", scheduler="slurm", hierarchy="unified"}', values: 500x460}
      - {series: 'cgsteward_leaked_cgroups{instance="n3", scheduler="slurm", hierarchy="unified"}', values: 0+1x90 90x370}
      - {series: 'cgsteward_leaked_cgroups{instance="n4", scheduler="slurm", hierarchy="unified"}', values: 0x39 900x10 0x410}
    alert_rule_test:
      - {alertname: CgstewardLeakGrowing, eval_time: 45m, exp_alerts: []} # too few
      - {alertname: CgstewardLeakGrowing, eval_time: 450m, exp_alerts: []} # level for six hours
      - alertname: CgstewardLeakGrowing
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning}
            exp_annotations:
              summary: n1 has 120 leaked cgroups, and they are growing
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#leaked

  # n2 is high and level, n3 has days left, and n4 has a burst of jobs.
  - interval: 1m
    input_series:
      - {series: 'cgsteward_memcg_live{instance="n1"}', values: 12000+100x120}
      - {series: 'cgsteward_memcg_live{instance="n2"}', values: 40000x120}
      - {series: 'cgsteward_memcg_live{instance="n3"}', values: 20000+5x120}
      - {series: 'cgsteward_memcg_live{instance="n4"}', values: 100x29 6000x90}
      - {series: 'cgsteward_memcg_limit{instance="n1"}', values: 65535x120}
      - {series: 'cgsteward_memcg_limit{instance="n2"}', values: 65535x120}
      - {series: 'cgsteward_memcg_limit{instance="n3"}', values: 65535x120}
      - {series: 'cgsteward_memcg_limit{instance="n4"}', values: 65535x120}
    alert_rule_test:
      - {alertname: CgstewardIdsRunningOut, eval_time: 40m, exp_alerts: []} # most ids are free
      - alertname: CgstewardIdsRunningOut
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical}
            exp_annotations:
              summary: n1 is on course to run out of memory cgroup ids within a day
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#ids-running-out

  - interval: 1m
    input_series:
      - {series: 'cgsteward_mkdir_failures_total{instance="n1", errno="ENOSPC"}', values: 0x9 1x40}
      - {series: 'cgsteward_mkdir_failures_total{instance="n1", errno="EAGAIN"}', values: 0x9 1x40}
      - {series: 'cgsteward_mkdir_failures_total{instance="n1", errno="ENOMEM"}', values: 0x9 1x40}
      - {series: 'cgsteward_mkdir_failures_total{instance="n1", errno="other"}', values: 0+9x50}
    alert_rule_test:
      - {alertname: CgstewardMkdirFailing, eval_time: 8m, exp_alerts: []} # only routine failures
      - {alertname: CgstewardMkdirFailing, eval_time: 40m, exp_alerts: []} # long ago
      - alertname: CgstewardMkdirFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: n1, errno: ENOSPC, severity: critical}
            exp_annotations:
              summary: A cgroup mkdir on n1 failed with ENOSPC
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#failed-mkdirs
          - exp_labels: {instance: n1, errno: ENOMEM, severity: warning}
            exp_annotations:
              summary: A cgroup mkdir on n1 failed with ENOMEM
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#failed-mkdirs
          - exp_labels: {instance: n1, errno: EAGAIN, severity: warning}
            exp_annotations:
              summary: A cgroup mkdir on n1 failed with EAGAIN
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#failed-mkdirs

  - interval: 1m
    input_series:
      - {series: 'cgsteward_events_lost_total{instance="n1"}', values: 0x9 70x29 0x10}
    alert_rule_test:
      - {alertname: CgstewardEventsLost, eval_time: 35m, exp_alerts: []} # long ago
      - {alertname: CgstewardEventsLost, eval_time: 45m, exp_alerts: []} # a restart is no loss
      - alertname: CgstewardEventsLost
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning}
            exp_annotations:
              summary: cgsteward on n1 has lost kernel events
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#lost-events

  - interval: 1m
    input_series:
      - {series: 'cgsteward_probe_attached{instance="n1", probe="mkdir"}', values: 0 1x49}
      - {series: 'cgsteward_probe_attached{instance="n1", probe="oom_kill"}', values: 0 1x19 0x30}
      - {series: 'cgsteward_probe_attached{instance="n1", probe="mkdir_failure"}', values: 0 1x19 0x30}
    alert_rule_test:
      - {alertname: CgstewardProbeDetached, eval_time: 18m, exp_alerts: []} # attached after the start
      - alertname: CgstewardProbeDetached
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning}
            exp_annotations:
              summary: 'eBPF probes that are not attached on n1: 2'
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#detached-probe

  - interval: 1m
    input_series:
      - {series: 'cgsteward_audit_failures_total{instance="n1"}', values: 0x9 1+1x5 6x30}
    alert_rule_test:
      - {alertname: CgstewardAuditFailing, eval_time: 8m, exp_alerts: []} # none failed
      - {alertname: CgstewardAuditFailing, eval_time: 40m, exp_alerts: []} # long ago
      - alertname: CgstewardAuditFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: n1, severity: critical}
            exp_annotations:
              summary: cgsteward on n1 cannot write its audit log, and so repairs nothing
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#audit-log-failing

  - interval: 1m
    input_series:
      - {series: 'cgsteward_config_last_reload_successful{instance="n1"}', values: 1x9 0x9 1x9}
    alert_rule_test:
      - {alertname: CgstewardReloadFailed, eval_time: 25m, exp_alerts: []} # corrected
      - alertname: CgstewardReloadFailed
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning}
            exp_annotations:
              summary: cgsteward on n1 refused its new config, and runs with the old
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#failed-reload

  - interval: 1m
    input_series:
      - {series: 'cgsteward_blind{instance="n1", cause="overdue"}', values: 0x9 1x9 0x9}
    alert_rule_test:
      - {alertname: CgstewardBlind, eval_time: 13m, exp_alerts: []} # too new
      - {alertname: CgstewardBlind, eval_time: 25m, exp_alerts: []} # it has returned
      - alertname: CgstewardBlind
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: n1, cause: overdue, severity: warning}
            exp_annotations:
              summary: 'cgsteward on n1 may miss a fault, or not repair it: overdue'
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#blind-daemon

  # n2 only reboots, and n3 is another exporter.
  - interval: 1m
    input_series:
      - {series: 'up{job="cgsteward", instance="n1"}', values: 1x19 0x20}
      - {series: 'up{job="cgsteward", instance="n2"}', values: 1x9 0x6 1x23}
      - {series: 'up{job="node", instance="n3"}', values: 0x40}
    alert_rule_test:
      - {alertname: CgstewardDown, eval_time: 15m, exp_alerts: []} # none for long
      - alertname: CgstewardDown
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: n1, job: cgsteward, severity: warning}
            exp_annotations:
              summary: Prometheus cannot scrape cgsteward on n1
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#daemon-down

  - interval: 1m
    external_labels: {cgsteward_docs: /docs}
    input_series:
      - {series: 'up{job="cgsteward", instance="n1"}', values: 1x19 stale}
      - {series: 'up{job="node", instance="n1"}', values: 1x40}
    alert_rule_test:
      - {alertname: CgstewardNotScraped, eval_time: 15m, exp_alerts: []} # it has one
      - alertname: CgstewardNotScraped
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: cgsteward, severity: warning}
            exp_annotations:
              summary: Prometheus has no target in a job named cgsteward
              runbook_url: /docs/runbooks.md#nothing-scraped

  - interval: 1m
    input_series:
      - {series: 'cgsteward_findings{instance="n1", kind="memory_short"}', values: 0x9 1x30}
      - {series: 'cgsteward_node_oom_kills_total{instance="n1"}', values: 0x9 1x30}
      - {series: 'cgsteward_oom_kills_total{instance="n2", scheduler="slurm"}', values: 0+1x40}
    alert_rule_test:
      - {alertname: CgstewardMemoryShort, eval_time: 20m, exp_alerts: []} # too new
      - alertname: CgstewardMemoryShort
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning, kind: memory_short}
            exp_annotations:
              summary: n1 has less memory for jobs than its scheduler may hand out
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#memory_short
      - alertname: CgstewardNodeOutOfMemory
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning}
            exp_annotations:
              summary: n1 ran out of memory, and the OOM killer ended a process
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#node-out-of-memory
      - {alertname: CgstewardNodeOutOfMemory, eval_time: 30m, exp_alerts: []} # it has passed

  # On n2 it is large and level, on n3 it grows and is small, and on n4 it took one step.
  - interval: 2m
    input_series:
      - {series: 'cgsteward_memory_kernel_unreclaimable_bytes{instance="n1"}', values: 12000+20x400}
      - {series: 'cgsteward_memory_kernel_unreclaimable_bytes{instance="n2"}', values: 30000x400}
      - {series: 'cgsteward_memory_kernel_unreclaimable_bytes{instance="n3"}', values: 1000+20x400}
      - {series: 'cgsteward_memory_kernel_unreclaimable_bytes{instance="n4"}', values: 1000x99 15000x300}
      - {series: 'cgsteward_memory_kind_bytes{instance="n1", kind="free"}', values: 100000x400}
      - {series: 'cgsteward_memory_kind_bytes{instance="n2", kind="free"}', values: 100000x400}
      - {series: 'cgsteward_memory_kind_bytes{instance="n3", kind="free"}', values: 100000x400}
      - {series: 'cgsteward_memory_kind_bytes{instance="n4", kind="free"}', values: 100000x400}
    alert_rule_test:
      - {alertname: CgstewardKernelMemoryGrowing, eval_time: 5h, exp_alerts: []} # too new
      - alertname: CgstewardKernelMemoryGrowing
        eval_time: 560m
        exp_alerts:
          - exp_labels: {instance: n1, severity: warning}
            exp_annotations:
              summary: The kernel on n1 is on course to hold half of the memory within a week
              runbook_url: file:///usr/share/doc/cgsteward/runbooks.md#growing-kernel-memory
