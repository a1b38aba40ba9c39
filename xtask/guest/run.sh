#!/bin/sh
# Runs the payload, reports its status on a serial port that is not the console, and powers off.
port=/dev/$(sed 's/.*guest.port=\([^ ]*\).*/\1/' /proc/cmdline)
exec </dev/null >"$port" 2>&1
stty -F "$port" 115200 raw -echo clocal
cd /guest || exit
HOME=/root PATH=/guest/bin:/usr/sbin:/usr/bin:/sbin:/bin sh ./main
printf '\nguest: exit %s\n' $?
stty -F "$port" 115200 # waits until the output has been sent
echo o >/proc/sysrq-trigger
sleep 30
