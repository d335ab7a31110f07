// Lets Python load AddressSanitizer's runtime late, and turn a kernel's first report into an exception.
#include <cstdio>
#include <sanitizer/asan_interface.h>

extern "C" {

char finding[8192];
static struct { void* start; size_t bytes; } fences[1024];
static int fence_count;

const char* __asan_default_options() {
  return "verify_asan_link_order=0:halt_on_error=0:suppress_equal_pcs=0:detect_leaks=0:symbolize=0:print_legend=0:"
         "handle_segv=0:handle_sigbus=0:handle_sigfpe=0:detect_stack_use_after_return=0:log_path=stderr";
}

void fence(void* start, size_t bytes) {
  fences[fence_count++] = {start, bytes};
  __asan_poison_memory_region(start, bytes);
}

void admit(void* start, size_t bytes) { __asan_unpoison_memory_region(start, bytes); }

void remove_fences() {
  for (; fence_count; --fence_count) admit(fences[fence_count - 1].start, fences[fence_count - 1].bytes);
}

// One report is enough, and a wrong kernel would make thousands.
void __asan_on_error() {
  if (!*finding)
    snprintf(finding, sizeof finding, "AddressSanitizer: %s of %zu bytes at %p", __asan_get_report_access_type() ? "write" : "read",
             __asan_get_report_access_size(), __asan_get_report_address());
  remove_fences();
}

void __ubsan_handle_type_mismatch_v1(void*, void* address) {
  if (!*finding) snprintf(finding, sizeof finding, "misaligned access at %p", address);
}

void __ubsan_handle_out_of_bounds(void*, long index) {
  if (!*finding) snprintf(finding, sizeof finding, "index %ld is outside a local or shared array", index);
}
}
