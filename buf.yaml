# `buf lint` checks the public interface. shard.proto is internal.
version: v2
modules:
  - path: proto/lorikeet_proto
    includes: [proto/lorikeet_proto/lorikeet]
lint:
  use: [STANDARD, COMMENTS]
