<!-- A 3 kg quadruped with two joints in each leg. Like most robots' own files, it has no floor and no gains. -->
<mujoco model="pup">
  <compiler angle="radian"/>
  <option timestep="0.005"/>

  <default>
    <joint axis="0 1 0" armature="0.005"/>
    <geom contype="0" conaffinity="1" rgba="0.85 0.85 0.8 1"/>
    <motor ctrlrange="-6 6"/>
    <default class="limb">
      <geom type="capsule" fromto="0 0 0 0 0 -0.12" size="0.012" mass="0.1" conaffinity="0"/>
    </default>
    <default class="foot">
      <geom type="sphere" pos="0 0 -0.12" size="0.02" mass="0.02" rgba="0.9 0.45 0.1 1"/>
    </default>
  </default>

  <worldbody>
    <light pos="0 0 3" dir="0.3 0.3 -1" directional="true"/>
    <body name="trunk" pos="0 0 0.3">
      <freejoint/>
      <geom type="box" size="0.18 0.07 0.03" mass="2.1"/>
      <site name="imu"/>
      <body name="front_left_thigh" pos="0.15 0.09 0">
        <joint name="front_left_hip" range="-1 2"/>
        <geom class="limb"/>
        <body name="front_left_shin" pos="0 0 -0.12">
          <joint name="front_left_knee" range="-2.5 0"/>
          <geom class="limb"/>
          <geom class="foot"/>
        </body>
      </body>
      <body name="front_right_thigh" pos="0.15 -0.09 0">
        <joint name="front_right_hip" range="-1 2"/>
        <geom class="limb"/>
        <body name="front_right_shin" pos="0 0 -0.12">
          <joint name="front_right_knee" range="-2.5 0"/>
          <geom class="limb"/>
          <geom class="foot"/>
        </body>
      </body>
      <body name="rear_left_thigh" pos="-0.15 0.09 0">
        <joint name="rear_left_hip" range="-1 2"/>
        <geom class="limb"/>
        <body name="rear_left_shin" pos="0 0 -0.12">
          <joint name="rear_left_knee" range="-2.5 0"/>
          <geom class="limb"/>
          <geom class="foot"/>
        </body>
      </body>
      <body name="rear_right_thigh" pos="-0.15 -0.09 0">
        <joint name="rear_right_hip" range="-1 2"/>
        <geom class="limb"/>
        <body name="rear_right_shin" pos="0 0 -0.12">
          <joint name="rear_right_knee" range="-2.5 0"/>
          <geom class="limb"/>
          <geom class="foot"/>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <motor joint="front_left_hip"/>
    <motor joint="front_left_knee"/>
    <motor joint="front_right_hip"/>
    <motor joint="front_right_knee"/>
    <motor joint="rear_left_hip"/>
    <motor joint="rear_left_knee"/>
    <motor joint="rear_right_hip"/>
    <motor joint="rear_right_knee"/>
  </actuator>

  <sensor>
    <accelerometer name="acceleration" site="imu"/>
  </sensor>
</mujoco>
