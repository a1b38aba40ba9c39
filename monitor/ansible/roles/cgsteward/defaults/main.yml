# A .deb or an .rpm on the machine that runs Ansible. If this is empty, the package comes from the
# repositories that the node already has.
cgsteward_package_file: ""

# The text of /etc/cgsteward/config.d/50-site.toml. Paste the end of `cgsteward report` here.
cgsteward_config: |
  enforce = []

# Whether site.yml adds cgsteward's Epilog and health check to slurm.conf, where the site has none.
# Leave this off if another role writes that file.
cgsteward_slurm_hooks: false
cgsteward_slurm_conf: /etc/slurm/slurm.conf
