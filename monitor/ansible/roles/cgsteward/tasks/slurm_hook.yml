- name: Set {{ cgsteward_hook.key }}
  vars:
    cgsteward_pattern: '(?im)^\s*{{ cgsteward_hook.key }}(?:\[\d+\])?\s*=\s*"?([^\s("]+)'
    cgsteward_in_file: "{{ cgsteward_slurm_file.content | b64decode | regex_findall(cgsteward_pattern) }}"
    cgsteward_in_force: "{{ cgsteward_slurm_running.stdout | regex_findall(cgsteward_pattern) }}"
    cgsteward_site_programs: >-
      {{ (cgsteward_in_file + cgsteward_in_force) | reject("match", "/usr/share/cgsteward/") | unique | list }}
  block:
    - name: Keep the site's own {{ cgsteward_hook.key }}
      ansible.builtin.debug:
        msg: >-
          {{ cgsteward_hook.key }} stays {{ cgsteward_site_programs | join(", ") }}.
          rollout.md in the manual has the line to add to it.
      when: cgsteward_site_programs | length > 0

    - name: Add cgsteward's {{ cgsteward_hook.key }}
      ansible.builtin.blockinfile:
        path: "{{ cgsteward_slurm_conf }}"
        marker: "# {mark} cgsteward's {{ cgsteward_hook.key }}"
        block: "{{ cgsteward_hook.lines | join('\n') }}"
      when: cgsteward_site_programs | length == 0 and cgsteward_in_file | length == 0
      notify: Reconfigure Slurm
