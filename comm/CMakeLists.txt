ferry_glob(sources *.cpp sharding/*.cpp)
target_sources(ferry_objects PRIVATE ${sources} transports/copies.cpp transports/wire.cpp)

# Gives one source file a vendor's header. The library itself is opened at run time.
function(ferry_vendor_source file headers)
  target_sources(ferry_objects PRIVATE ${file})
  list(TRANSFORM headers PREPEND -isystem)
  set_source_files_properties(${file} TARGET_DIRECTORY ferry_objects PROPERTIES COMPILE_OPTIONS "${headers}"
                              COMPILE_DEFINITIONS "${ARGN}")
endfunction()

# Each MPI has a binary interface of its own, and ferry speaks Open MPI's. Only that one ships this header.
if(MPI_CXX_FOUND)
  find_path(FERRY_OPEN_MPI_INCLUDE_DIR mpi_portable_platform.h HINTS ${MPI_CXX_INCLUDE_DIRS} NO_DEFAULT_PATH)
endif()
if(MPI_CXX_FOUND AND FERRY_OPEN_MPI_INCLUDE_DIR)
  ferry_vendor_source(transports/mpi.cpp "${FERRY_OPEN_MPI_INCLUDE_DIR}" OMPI_SKIP_MPICXX
                      FERRY_MPI_FILE="${MPI_mpi_LIBRARY}")
else()
  target_sources(ferry_objects PRIVATE transports/mpi_absent.cpp)
endif()

if(FERRY_CUDA AND FERRY_NCCL_INCLUDE_DIR)
  ferry_vendor_source(transports/nccl.cpp "${FERRY_NCCL_INCLUDE_DIR}")
  target_sources(ferry_objects PRIVATE transports/watchdog.cpp)
else()
  target_sources(ferry_objects PRIVATE transports/nccl_absent.cpp)
endif()
