# Puts Debian's kernel $NAME in the current directory, as vmlinuz.
# The cloud kernels have NVMe and ext4 built in. The one with 16 KiB pages needs its modules.
case ${NAME#linux-} in
  5.10) use_suites amd64 bullseye-security; package='image-5\.10\..*-cloud-amd64' ;;
  6.1) use_suites amd64 bookworm bookworm-security; package='image-6\.1\..*-cloud-amd64' ;;
  6.12) use_suites amd64 trixie; package='image-6\.12\..*-cloud-amd64' ;;
  7.3) use_suites amd64 trixie-backports; package='binary-7\.3\..*-cloud-amd64' ;;
  6.12-arm64) use_suites arm64 trixie; package='image-6\.12\..*-arm64-16k' ;;
esac
unpack "$(apt-cache pkgnames linux- | grep -x "linux-$package" | sort -V | tail -n 1)"
mv "$(find apt/files -type f -name 'vmlinuz*')" vmlinuz

if [[ $NAME == *arm64 ]]; then
  depmod --basedir apt/files/usr "$(ls apt/files/usr/lib/modules)"
  mv apt/files/usr/lib/modules/* modules
else # only overlayfs, FUSE and loop devices, which need no other module, and which 7.3's package lacks
  mkdir modules
  find apt/files \( -name 'overlay.ko*' -o -name 'fuse.ko*' -o -name 'loop.ko*' \) -printf './%f:\n' -exec cp {} modules \; >modules/modules.dep
fi
