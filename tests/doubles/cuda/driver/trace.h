// A record of the calls that a program makes, on all of its threads.
#pragma once

#include <cuda.h>

#include <string>

namespace cudasim {

// Marks an entry point for as long as it runs. Entry points call each other,
// so only the outermost one on a thread becomes a line of the trace.
class Call {
 public:
  explicit Call(const char* name);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();
};

// The body of an entry point whose request has no effect on the simulation.
inline CUresult Accept(const char* name) {
  const Call call(name);
  return CUDA_SUCCESS;
}

// Whether a note would be kept. Callers ask first to spare the formatting.
bool IsTracing();

// Adds a word or two to the line of this thread's current call.
void Note(const std::string& text);

// Prints to stderr, once for each text.
void WarnOnce(const std::string& text);

}  // namespace cudasim
