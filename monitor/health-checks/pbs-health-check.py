# A PBS hook that takes the node offline while `cgsteward check` is critical. On the server:
#
#   qmgr -c 'create hook cgsteward_health event=exechost_periodic,freq=300,alarm=60'
#   qmgr -c 'import hook cgsteward_health application/x-python default /usr/share/cgsteward/health-checks/pbs-health-check.py'
#
# It leaves alone a vnode that is already offline, and brings one back only if it has our comment.
import os
import subprocess

import pbs

OURS = "cgsteward: CRITICAL: "
# While this is missing, a healthy node asks the server nothing. It outlasts a reboot.
MARKER = os.path.join(
    pbs.pbs_conf.get("PBS_MOM_HOME") or pbs.pbs_conf["PBS_HOME"], "mom_priv", "cgsteward.offline"
)

event = pbs.event()
check = subprocess.run(
    ["/usr/bin/cgsteward", "check"],
    stdin=subprocess.DEVNULL,
    stdout=subprocess.PIPE,
    encoding="ascii",
    errors="replace",
)
summary = check.stdout.strip()
# The kinds of finding come before the first parenthesis. A daemon that has just started has yet to
# confirm a stray or a stuck job.
kinds = summary.partition("(")[0]
is_healthy = kinds.startswith(("OK:", "WARNING:")) and " stray" not in kinds and " stuck" not in kinds

if summary.startswith("CRITICAL:"):
    open(MARKER, "w").close()
    for name, vnode in event.vnode_list.items():
        if not pbs.server().vnode(name).state & pbs.ND_OFFLINE:
            vnode.state = pbs.ND_OFFLINE
            vnode.comment = f"cgsteward: {summary}"
elif is_healthy and os.path.exists(MARKER):
    ours = [name for name in event.vnode_list if str(pbs.server().vnode(name).comment).startswith(OURS)]
    for name in ours:
        event.vnode_list[name].state = pbs.ND_FREE
        event.vnode_list[name].comment = None
    if not ours:
        os.remove(MARKER)
event.accept()
