#!/bin/sh
# Runs the payload, reports its status on the second serial port, and powers off.
exec </dev/null >/dev/ttyS1 2>&1
stty -F /dev/ttyS1 115200 raw -echo clocal
cd /guest || exit
HOME=/root PATH=/guest/bin:/usr/sbin:/usr/bin:/sbin:/bin sh ./main
printf '\nguest: exit %s\n' $?
stty -F /dev/ttyS1 115200 # waits until the output has been sent
echo o >/proc/sysrq-trigger
sleep 30
