cmake_minimum_required(VERSION 3.24...4.5)
project(tensorferry LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "tensorferry runs on Linux only")
endif()

set(FERRY_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
set(FERRY_PLUGINS "" CACHE PATH "A folder of further transports to build in")
option(FERRY_COVERAGE "Report coverage to a fuzzer" OFF)
option(FERRY_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

if(FERRY_SANITIZE)
  add_compile_options(-fsanitize=${FERRY_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g1 -Og)
  add_link_options(-fsanitize=${FERRY_SANITIZE})
endif()
if(FERRY_SANITIZE STREQUAL "thread")
  # Builds sooner. The fences that it warns of order memory that other processes write.
  add_compile_options(-O0 -Wno-tsan)
endif()
if(FERRY_COVERAGE)
  add_compile_options(-O0 -fsanitize-coverage=trace-pc,trace-cmp)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.cpp)
if(FERRY_PLUGINS)
  file(GLOB_RECURSE plugins CONFIGURE_DEPENDS ${FERRY_PLUGINS}/*.cpp)
  list(APPEND sources ${plugins})
endif()
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN tensorferry ${sources})
target_include_directories(_native PRIVATE native)
target_link_libraries(_native PRIVATE Threads::Threads)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-missing-field-initializers
                                       $<$<BOOL:${FERRY_WERROR}>:-Werror>)
# Each folder compiles as one unit, since most of a file's time would go to the same templates.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME group)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

include(native/device/kernels.cmake)
include(native/storage/liburing.cmake)

install(TARGETS _native LIBRARY DESTINATION tensorferry)
