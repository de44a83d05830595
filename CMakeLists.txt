cmake_minimum_required(VERSION 3.26...4.1)
project(jaxgpu LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)

function(ask_python variable code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

function(find_in_wheel variable wheel path)
  ask_python(found
    "from importlib.metadata import distribution as d; print(d('${wheel}').locate_file('${path}'))")
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()

# The compiler is the one from PyPI, whatever the system has, unless the caller names another.
if(NOT DEFINED CMAKE_CUDA_COMPILER)
  find_in_wheel(cuda_root nvidia-cuda-nvcc nvidia/cu13)
  set(CMAKE_CUDA_COMPILER "${cuda_root}/bin/nvcc")
  string(APPEND CMAKE_CUDA_FLAGS_INIT " -L\"${cuda_root}/lib\"")  # nvcc itself looks in lib64.
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
enable_language(CUDA)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE cc)
target_include_directories(settings SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

# These use nothing newer than sm_80, so one PTX serves it and sm_90 too. Making PTX is two thirds of
# the compiler's work. They come first because the slowest file is among them.
add_library(plain OBJECT
  cc/rnn/tiny.cu cc/rnn/stepwise_fma.cu cc/common/device.cu cc/gemm/fma.cu cc/gemm/sum_of_splits.cu
  cc/tokens/gather.cu cc/tokens/layer_norm_backward.cu cc/tokens/layer_norm_forward.cu)
set_target_properties(plain PROPERTIES CUDA_ARCHITECTURES 75-real)
target_compile_options(plain PRIVATE "--generate-code=arch=compute_80,code=[sm_80,sm_90,compute_80]")
target_link_libraries(plain PUBLIC settings)

add_library(hopper OBJECT
  cc/gemm/sm90_wgmma.cu cc/gemm/sm90_wgmma_gather.cu
  cc/rnn/sm90_resident_forward.cu cc/rnn/sm90_resident_backward.cu cc/rnn/sm90_wide.cu
  cc/rnn/sm90_streaming_forward.cu cc/rnn/sm90_streaming_backward.cu)
target_link_libraries(hopper PUBLIC settings)

# sm_80 code also runs on sm_86 and sm_89. The driver compiles the PTX for anything after sm_90.
add_library(ampere OBJECT
  cc/gemm/sm80_mma.cu cc/rnn/stepwise_mma_backward.cu cc/rnn/stepwise_mma_forward.cu)
set_target_properties(ampere PROPERTIES CUDA_ARCHITECTURES "80-real;90")
target_link_libraries(ampere PUBLIC settings)

# Each architecture rounds to TF32 in its own way, so these share no PTX.
add_library(kernels STATIC
  cc/gemm/pack.cu cc/gemm/pack_images.cu cc/gemm/repair.cu
  cc/gemm/pipeline.cc cc/gemm/planner.cc cc/rnn/planner.cc)
set_target_properties(kernels PROPERTIES CUDA_ARCHITECTURES "75-real;80-real;90")
target_link_libraries(kernels PUBLIC plain ampere hopper)

ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
find_package(nanobind CONFIG REQUIRED)
find_in_wheel(xla_headers jaxlib jaxlib/include)
ask_python(jaxlib_version "from importlib.metadata import version; print(version('jaxlib'))")

# A top-level module, so that Python finds it even where a source checkout shadows the package.
nanobind_add_module(_jaxgpu_cuda STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
                    cc/module.cc cc/common/call.cc cc/gemm/handler.cc cc/rnn/handler.cc
                    cc/conv/handler.cc cc/gemm/arguments.cc cc/tokens/handler.cc)
# Reading the headers is most of the work on these small files.
set_target_properties(_jaxgpu_cuda PROPERTIES UNITY_BUILD ON)
get_target_property(nanobind_library _jaxgpu_cuda LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
set_target_properties(${nanobind_library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(_jaxgpu_cuda SYSTEM PRIVATE "${xla_headers}")
target_compile_definitions(_jaxgpu_cuda PRIVATE JAXGPU_JAXLIB_VERSION="${jaxlib_version}")
target_link_libraries(_jaxgpu_cuda PRIVATE kernels)
target_link_options(_jaxgpu_cuda PRIVATE LINKER:--exclude-libs,ALL)  # Our cudart stays ours.
install(TARGETS _jaxgpu_cuda LIBRARY DESTINATION .)
install(FILES cc/_jaxgpu_cuda.pyi DESTINATION .)

foreach(sweep sweep_schedules sweep_tiles)
  add_executable(${sweep} EXCLUDE_FROM_ALL benchmarks/${sweep}.cu)
  target_link_libraries(${sweep} PRIVATE kernels)
endforeach()
