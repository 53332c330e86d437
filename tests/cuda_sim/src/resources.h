// Counts of what callers still hold, from the files that hand it out.
#pragma once

long live_pinned_buffers();
long live_modules();
long live_programs();
long changed_blas_handles();
