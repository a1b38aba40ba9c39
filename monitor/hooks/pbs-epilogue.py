# A PBS hook that has the enforced repairs done for a job before the node gets its next. On the server:
#
#   qmgr -c 'create hook cgsteward_epilogue event=execjob_epilogue,order=200,alarm=40'
#   qmgr -c 'import hook cgsteward_epilogue application/x-python default /usr/share/cgsteward/hooks/pbs-epilogue.py'
#
# The order puts it after the cgroups hook. It accepts the event whatever happens.
import subprocess

import pbs

event = pbs.event()
try:
    call = subprocess.run(
        ["/usr/bin/cgsteward", "epilog", "--job", str(event.job.id)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    for line in call.stdout.splitlines():
        pbs.logmsg(pbs.LOG_WARNING, line)
except OSError as error:
    pbs.logmsg(pbs.LOG_WARNING, f"cannot run cgsteward: {error}")
event.accept()
