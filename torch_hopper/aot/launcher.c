// Runs the kernel launches of a plan, on TVM-FFI's ABI alone.
//
//   run([launches, gpu, stream, inputs, read_context, context], address...) -> whether it refused
//
// It refuses if one of the first `inputs` addresses is misaligned, or if `read_context`, the address
// of cuCtxGetCurrent or else 0, gives another context.
//
// A launch is [kernel, arguments, relocations]. A relocation is four numbers: an argument, its
// entry if it is a table or else -1, one of the addresses, and an offset from that. The arguments
// are patched in place, so a plan serves one thread.

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

enum { ALIGNMENT = 16 };
enum { LAUNCHES, GPU, STREAM, INPUTS, READ_CONTEXT, CONTEXT };

static TVMFFISeqCell *array(const TVMFFIAny *value) { return (TVMFFISeqCell *)(value->v_obj + 1); }

static TVMFFIAny *items(const TVMFFIAny *value) { return array(value)->data; }

static int launch(const TVMFFIAny *fields, const TVMFFIAny *addresses) {
  TVMFFIAny *arguments = items(&fields[1]), *relocations = items(&fields[2]), result = {0};
  for (int64_t i = 0; i < array(&fields[2])->size; i += 4) {
    TVMFFIAny *argument = &arguments[relocations[i].v_int64];
    int64_t entry = relocations[i + 1].v_int64, base = addresses[relocations[i + 2].v_int64].v_int64;
    (entry < 0 ? argument : &items(argument)[entry])->v_int64 = base + relocations[i + 3].v_int64;
  }
  return TVMFFIFunctionCall(fields[0].v_obj, arguments, array(&fields[1])->size, &result);
}

static int fits(const TVMFFIAny *program, const TVMFFIAny *addresses) {
  int (*read_context)(int64_t *) = (int (*)(int64_t *))program[READ_CONTEXT].v_int64;
  int64_t bits = 0, context = 0;
  for (int64_t i = 0; i < program[INPUTS].v_int64; i++) bits |= addresses[i].v_int64;
  if (read_context) read_context(&context);
  return bits % ALIGNMENT == 0 && context == program[CONTEXT].v_int64;
}

TVM_FFI_DLL_EXPORT int __tvm_ffi_run(void *self, const TVMFFIAny *args, int32_t count,
                                     TVMFFIAny *result) {
  const TVMFFIAny *program = items(&args[0]), *addresses = &args[1];
  *result = (TVMFFIAny){.type_index = kTVMFFIBool, .v_int64 = !fits(program, addresses)};
  if (result->v_int64) return 0;

  int64_t gpu = program[GPU].v_int64;
  TVMFFIStreamHandle earlier, stream = (TVMFFIStreamHandle)program[STREAM].v_int64;
  if (TVMFFIEnvSetStream(kDLCUDA, gpu, stream, &earlier)) return -1;
  int status = 0;
  for (int64_t i = 0; i < array(&program[LAUNCHES])->size && !status; i++)
    status = launch(items(&items(&program[LAUNCHES])[i]), addresses);
  TVMFFIEnvSetStream(kDLCUDA, gpu, earlier, 0);
  return status;
}
