- name: Reconfigure Slurm
  ansible.builtin.command: scontrol reconfigure
  changed_when: true
  run_once: true
