#include "tests/doubles/cuda/driver/trace.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>

namespace cudasim {
namespace {

struct Trace {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): read once, at the first call.
  const bool log_to_stderr = std::getenv("CUDASIM_LOG") != nullptr;
  std::atomic<bool> recording{false};
  std::mutex mutex;
  std::string lines;
  std::set<std::string> warnings;
};

// Never destroyed, because frameworks call the driver from exit handlers.
Trace& GetTrace() {
  static auto* trace = new Trace;
  return *trace;
}

thread_local int depth = 0;
// A pointer, because a thread's destructors may run before its last call.
thread_local std::string* line = nullptr;

}  // namespace

Call::Call(const char* name) {
  if (depth++ > 0) return;
  const Trace& trace = GetTrace();
  if (trace.recording || trace.log_to_stderr) {
    line = new std::string(std::to_string(gettid()) + " " + name);
  }
}

Call::~Call() {
  if (--depth > 0 || line == nullptr) return;
  Trace& trace = GetTrace();
  if (trace.log_to_stderr)
    std::fprintf(stderr, "[cudasim] %s\n", line->c_str());
  if (trace.recording) {
    const std::lock_guard lock(trace.mutex);
    trace.lines += *line + "\n";
  }
  delete line;
  line = nullptr;
}

bool IsTracing() { return line != nullptr; }

void Note(const std::string& text) {
  if (line != nullptr) *line += " " + text;
}

void WarnOnce(const std::string& text) {
  Trace& trace = GetTrace();
  const std::lock_guard lock(trace.mutex);
  if (trace.warnings.insert(text).second) {
    std::fprintf(stderr, "[cudasim] %s\n", text.c_str());
  }
}

extern "C" {

// The build gives this body to every entry point that has none of its own.
int cudasim_unimplemented(const char* name, int result) {
  const Call call(name);
  WarnOnce(std::string("not simulated: ") + name);
  return result;
}

void cudasim_trace_start() {
  Trace& trace = GetTrace();
  const std::lock_guard lock(trace.mutex);
  trace.lines.clear();
  trace.recording = true;
}

// Returns a line "THREAD CALL NOTES" for each call, valid until the next stop.
const char* cudasim_trace_stop() {
  static auto* finished = new std::string;
  Trace& trace = GetTrace();
  const std::lock_guard lock(trace.mutex);
  trace.recording = false;
  *finished = trace.lines;
  return finished->c_str();
}

}  // extern "C"
}  // namespace cudasim
