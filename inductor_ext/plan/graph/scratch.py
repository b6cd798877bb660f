"""A copy of a graph to plan on, so that a plan that fails or is tried again leaves no trace."""

from torch.fx import Graph, Node, map_arg


class Scratch:
    def __init__(self, original: Graph) -> None:
        self._original, self.graph = original, Graph(original.owning_module)
        copies: dict[Node, Node] = {}
        for node in original.nodes:
            copies[node] = self.graph.node_copy(node, copies.__getitem__)
        self.originals = {copy: node for node, copy in copies.items()}

    def commit(self) -> None:
        """Make the original graph what the copy has become. The nodes that remain are the same objects."""
        graph, real = self._original, {}
        output = graph.output_node()
        for node in self.graph.nodes:
            real[node] = self.originals.get(node) or graph.create_node(node.op, node.target, name=node.name)
            real[node].args, real[node].kwargs = map_arg((node.args, node.kwargs), real.__getitem__)
            real[node].meta = node.meta
            if real[node] is not output:
                output.prepend(real[node])
        for copy, node in reversed(self.originals.items()):
            if copy not in real:
                graph.erase_node(node)
