# Emit the two modules as main.cc says, then: cmake -B build && cmake --build build && build/distribution
cmake_minimum_required(VERSION 3.21)
project(distribution LANGUAGES CXX CUDA)
find_package(CUDAToolkit REQUIRED)

add_subdirectory(modules)
add_executable(distribution main.cc)
target_link_libraries(distribution PRIVATE scanfold::softmax scanfold::cumsum CUDA::cudart_static)
