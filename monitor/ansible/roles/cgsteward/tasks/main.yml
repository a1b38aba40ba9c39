- name: Install the package from the node's repositories
  ansible.builtin.package:
    name: cgsteward
  when: cgsteward_package_file == ""

- name: Install the package from a file
  when: cgsteward_package_file != ""
  vars:
    cgsteward_package_copy: /var/cache/{{ cgsteward_package_file | basename }}
  block:
    - name: Copy the package to the node
      ansible.builtin.copy:
        src: "{{ cgsteward_package_file }}"
        dest: "{{ cgsteward_package_copy }}"
        mode: "0644"

    - name: Install the .deb
      ansible.builtin.apt:
        deb: "{{ cgsteward_package_copy }}"
      when: ansible_facts.pkg_mgr == "apt"

    - name: Install the .rpm
      ansible.builtin.dnf:
        name: "{{ cgsteward_package_copy }}"
        # The packages that `cargo xtask package` builds have no signature.
        disable_gpg_check: true
      when: ansible_facts.pkg_mgr != "apt"

- name: Write the config
  ansible.builtin.copy:
    content: "# Ansible writes this file.\n{{ cgsteward_config }}"
    dest: /etc/cgsteward/config.d/50-site.toml
    mode: "0644"
    backup: true
    validate: /usr/bin/cgsteward check-config --config %s
  register: cgsteward_drop_in

- name: Enable and start the service
  ansible.builtin.systemd:
    name: cgsteward
    enabled: true
    state: started

# A handler would not run after another node's failure, and the next run would then see no change.
- name: Reload the config
  ansible.builtin.systemd:
    name: cgsteward
    state: reloaded
  when: cgsteward_drop_in is changed
