<?xml version="1.0" encoding="utf-8"?>
<testsuites name="onnxproof" tests="5" failures="0" errors="0" skipped="1">
  <testsuite name="original.onnx" tests="5" failures="0" errors="0" skipped="1">
    <properties>
      <property name="command" value="onnxproof verify original.onnx right.onnx --report report.json --report report.html --report report.xml --report report.md" />
      <property name="python" value="3.11.7" />
      <property name="system" value="Linux" />
      <property name="machine" value="x86_64" />
      <property name="cpu_features" value="avx2" />
      <property name="onnxproof" value="0.1.0" />
      <property name="torch" value="2.14.1" />
      <property name="transformers" value="5.27.1" />
      <property name="onnx" value="1.24.0" />
      <property name="onnxscript" value="0.7.2" />
      <property name="onnxruntime" value="1.32.0" />
      <property name="numpy" value="2.4.6" />
    </properties>
    <testcase classname="original.onnx" name="verdict">
      <system-out>All 3 cases that count agree with the original.
To repeat: onnxproof verify original.onnx right.onnx --report report.json --report report.html --report report.xml --report report.md</system-out>
    </testcase>
    <testcase classname="original.onnx.cases" name="usual_shape">
      <system-out>x: [2, 4]
y (right.onnx, onnxruntime): error 0, limit 1.9e-06</system-out>
    </testcase>
    <testcase classname="original.onnx.cases" name="extreme_values">
      <system-out>x: [2, 4]
y (right.onnx, onnxruntime): error 0, limit 1.9e-06</system-out>
    </testcase>
    <testcase classname="original.onnx.cases" name="same_input_again">
      <system-out>x: [2, 4]
y (right.onnx, onnxruntime): error 0, limit 1.9e-06</system-out>
    </testcase>
    <testcase classname="original.onnx.untested" name="real text, pictures or sound">
      <skipped message="the checkpoint has no tokenizer or processor that can be loaded">real text, pictures or sound</skipped>
    </testcase>
  </testsuite>
</testsuites>
