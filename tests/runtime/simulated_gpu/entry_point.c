/* A libcuda that has only the function through which cuda-bindings finds all the others. Python supplies those. */

void *(*find_function)(const char *name, int version);

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
  *function = find_function(name, version);
  if (status) *status = *function ? 0 : 1;
  return 0;
}
