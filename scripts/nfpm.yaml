name: stepwatch
version: ${VERSION}
arch: ${ARCH}
description: Notices when a training job hangs, explains why, and restarts it
maintainer: The stepwatch project
license: MIT
contents:
  - {src: "${TREE}/bin/stepwatch", dst: /usr/bin/stepwatch, expand: true}
  - {src: "${TREE}/include/stepwatch.h", dst: /usr/include/stepwatch.h, expand: true}
  - {src: "${TREE}/share/", dst: /usr/share, expand: true}
overrides:
  deb: {depends: [libc6 (>= 2.28)]}
  rpm: {depends: [glibc >= 2.28]}
