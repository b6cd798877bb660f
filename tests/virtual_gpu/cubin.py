"""Read the PTX out of a cubin. Under `-lineinfo`, ptxas keeps its input there, line for line."""

import ctypes
import struct

_PTX_SECTION = b".nv_debug_ptx_txt"


def ptx_at(address):
    """The driver is given a cubin's address and not its size, so this follows the ELF file's own offsets."""

    def read(offset, layout):
        return struct.unpack(layout, ctypes.string_at(address + offset, struct.calcsize(layout)))

    if read(0, "4s") != (b"\x7fELF",):
        raise ValueError("the module is not a cubin")
    table, entry_bytes, count, names_index = read(0x28, "<Q10xHHH")
    sections = [read(table + index * entry_bytes, "<I20xQQ") for index in range(count)]
    _, names, _ = sections[names_index]
    for name, offset, size in sections:
        if ctypes.string_at(address + names + name) == _PTX_SECTION:
            return ctypes.string_at(address + offset, size).replace(b"\0", b"\n").decode()
    raise ValueError("the cubin holds no PTX, since it was assembled without -lineinfo")
