"""Every Python process of `make test-cluster` runs this first, so that Ray addresses nothing beyond the bridge."""

from ray._private import node, services

# This server would probe cloud metadata and report usage.
node.Node.start_api_server = lambda *_, **__: None
# Ray finds a machine's own address by asking for a route to a public name server. Ask for one to the head.
_from_perspective = services.node_ip_address_from_perspective
services.node_ip_address_from_perspective = lambda _=None: _from_perspective("10.0.0.1:6379")
