# Adds the Epilog and the health check to slurm.conf. A program that the site already has is kept.
- name: Read the settings in force, which may come from an included file
  ansible.builtin.command: scontrol show config
  register: cgsteward_slurm_running
  changed_when: false
  check_mode: false

- name: Read slurm.conf, which may have changed since Slurm read it
  ansible.builtin.slurp:
    src: "{{ cgsteward_slurm_conf }}"
  register: cgsteward_slurm_file

- name: Add each hook that slurm.conf lacks
  ansible.builtin.include_tasks: slurm_hook.yml
  loop:
    - key: Epilog
      lines:
        - Epilog=/usr/share/cgsteward/hooks/slurm-epilog
    - key: HealthCheckProgram
      lines:
        - HealthCheckProgram=/usr/share/cgsteward/health-checks/slurm-health-check
        - HealthCheckInterval=300
  loop_control:
    loop_var: cgsteward_hook
    label: "{{ cgsteward_hook.key }}"
