# Installs and configures cgsteward on the inventory's group `compute`. The variables are in
# roles/cgsteward/defaults/main.yml, and installing.md in the manual has an example.
- name: Run cgsteward on the compute nodes
  hosts: compute
  become: true
  # Slurm drains a node that lacks the Epilog, so the next play must not start if a node has failed.
  any_errors_fatal: true
  roles:
    - cgsteward

- name: Have Slurm call cgsteward
  hosts: compute:slurm_controller
  become: true
  gather_facts: false
  tasks:
    - name: Add the hooks to slurm.conf
      ansible.builtin.import_role:
        name: cgsteward
        tasks_from: slurm
      when: cgsteward_slurm_hooks | bool
