// The library's functions, which launch.py calls.
#include "machine.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

// As launch.py packs it. The ranges follow it in memory.
struct Request {
  u64 grid[3], threads, shared_bytes, dependent, seed, checked_blocks, range_count;
};

std::string row(const char* status, const std::string& what, int line, int other_line = 0, u64 count = 1) {
  using std::to_string;
  return status + ("\t" + to_string(line)) + "\t" + to_string(other_line) + "\t" + to_string(count) + "\t" +
         what + "\n";
}

// The text lasts until this thread's next call.
const char* kept(std::string text) {
  static thread_local std::string last;
  last = std::move(text);
  return last.c_str();
}

}  // namespace

EXPORTED Kernel* emulator_load(const char* assembled) { return new Kernel(assembled); }

EXPORTED void emulator_unload(Kernel* kernel) { delete kernel; }

EXPORTED const char* emulator_unsupported_lines(const Kernel* kernel) {
  std::string lines;
  for (const Instruction& in : kernel->code)
    if (in.is_unsupported) lines += std::to_string(in.line) + " ";
  return kept(lines);
}

// Returns a row for the error, if any, a row for each finding, and the number of instructions that warps ran.
EXPORTED const char* emulator_run(const Kernel* kernel, const Request* request, const u8* arguments) {
  Launch launch{*kernel,
                {u32(request->grid[0]), u32(request->grid[1]), u32(request->grid[2])},
                u32(request->threads),
                u32(request->shared_bytes),
                request->dependent != 0,
                Random{request->seed}};
  auto ranges = (const Range*)(request + 1);
  launch.ranges.assign(ranges, ranges + request->range_count);
  std::string reply;
  try {
    run_grid(launch, arguments, request->checked_blocks);
  } catch (const Fault& error) {
    reply = row("fault", error.what(), launch.failed_line);
  } catch (const std::exception& error) {
    reply = row("unsupported", error.what(), launch.failed_line);
  }
  for (auto& [finding, count] : launch.findings) {
    auto& [kind, line, other_line] = finding;
    reply += row("finding", kind, line, other_line, count);
  }
  return kept(reply + std::to_string(launch.executed));
}
