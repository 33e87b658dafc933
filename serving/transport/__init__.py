"""Messages between processes and hosts: their encoding, the TCP channel, a replica's process group, and KV pages."""
