# A PBS hook that takes the node offline while `cgsteward check` is critical. On the server:
#
#   qmgr -c 'create hook cgsteward_health event=exechost_periodic,freq=300,alarm=60'
#   qmgr -c 'import hook cgsteward_health application/x-python default /usr/share/cgsteward/health-checks/pbs-health-check.py'
#
# It leaves alone a vnode that someone else took offline. It brings one back only if that has our
# comment, and the check has seen the fault gone.
import os
import re
import subprocess

import pbs

# The comments that this hook gives, and that its first release gave.
OURS = re.compile(r"[a-z_]+ \(cgsteward: CRITICAL: [^()]*\)$|cgsteward: CRITICAL: ")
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
critical = re.match(r"CRITICAL: \d+ (\w+)[^;(]*", summary)
# These kinds of fault are neither confirmed nor ruled out, as after a restart of the daemon.
undecided = set(summary.partition("; undecided: ")[2].split(", "))

if critical:
    open(MARKER, "w").close()
    comment = f"{critical[1]} (cgsteward: {critical[0]})"
    for name, vnode in event.vnode_list.items():
        on_server = pbs.server().vnode(name)
        if not on_server.state & pbs.ND_OFFLINE:
            vnode.state = pbs.ND_OFFLINE
            vnode.comment = comment
        elif OURS.match(str(on_server.comment)) and str(on_server.comment) != comment:
            vnode.comment = comment
elif summary.startswith(("OK:", "WARNING:")) and os.path.exists(MARKER):
    ours = False
    for name, vnode in event.vnode_list.items():
        comment = str(pbs.server().vnode(name).comment)
        if OURS.match(comment):
            ours = True
            if undecided.isdisjoint(re.findall(r"\d (\w+)", comment)):
                vnode.state = pbs.ND_FREE
                vnode.comment = None
    if not ours:
        os.remove(MARKER)
event.accept()
