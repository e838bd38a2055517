"""The sharded optimizer: its buckets, offloading to the host, and ZeRO-2."""
