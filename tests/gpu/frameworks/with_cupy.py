import json

import cupy

matrix = cupy.arange(512 * 512, dtype=cupy.float64).reshape(512, 512) % 7
square = cupy.ElementwiseKernel("float64 x", "float64 y", "y = x * x", "square")
results = [float(each.sum()) for each in (matrix @ matrix, square(matrix), cupy.sort(matrix))]
print(json.dumps({"results": results, "total": cupy.cuda.runtime.memGetInfo()[1]}))
