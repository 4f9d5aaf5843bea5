# The copy kernels are kept as PTX, which the driver compiles, so building needs no CUDA toolkit.
set(ptx_file ${CMAKE_CURRENT_LIST_DIR}/kernels.ptx)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ptx_file})
file(READ ${ptx_file} ptx)
file(CONFIGURE OUTPUT generated/kernels_ptx.inc CONTENT "R\"ptx(@ptx@)ptx\"\n" @ONLY)
target_include_directories(_native PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
