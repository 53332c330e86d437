#include "resources.h"

#include "calls.h"
#include "cards.h"
#include "exports.h"
#include "streams.h"

// Everything that a caller could leave behind, as JSON. Two of the counts are the calling thread's.
EXPORT const char *sim_resources() {
  std::lock_guard guard(big_lock);
  const std::pair<const char *, long> counts[] = {
      {"retained contexts", retained_contexts()},
      {"pushed contexts", pushed_contexts()},
      {"streams", live_streams()},
      {"events", live_events()},
      {"pinned buffers", live_pinned_buffers()},
      {"modules", live_modules()},
      {"programs", live_programs()},
      {"changed cuBLAS handles", changed_blas_handles()},
      {"uncleared errors", last_runtime_error != 0}, // torch would raise it as its own
  };
  thread_local std::string json;
  json.clear();
  for (const auto &[name, count] : counts) {
    json += (json.empty() ? "{\"" : ",\"") + std::string(name) + "\":" + std::to_string(count);
  }
  return (json += "}").c_str();
}
